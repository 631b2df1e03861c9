/* An HTTP server with a thread for each connection, which polls before each read, as libmicrohttpd does. With the
 * argument "pthreads" it uses those. */
#define _GNU_SOURCE
#include <arachne.h>
#include <arpa/inet.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_pthreads;

static void *converse(void *argument) {
    static const char reply[] = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
    struct pollfd input = {(int)(intptr_t)argument, POLLIN, 0};
    char request[1024];
    while ((is_pthreads ? poll : arachne_poll)(&input, 1, -1) == 1 && recv(input.fd, request, sizeof request, 0) > 0 &&
           send(input.fd, reply, sizeof reply - 1, MSG_NOSIGNAL) > 0) {}
    close(input.fd);
    return NULL;
}

int main(int argc, const char **argv) {
    is_pthreads = argc > 1 && strcmp(argv[1], "pthreads") == 0;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if ((!is_pthreads && arachne_init(&argc, argv)) || bind(listener, (struct sockaddr *)&address, size) ||
        listen(listener, 65535) || getsockname(listener, (struct sockaddr *)&address, &size))
        abort();
    printf("127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);
    for (int fd; (fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0;) {
        pthread_t pthread;
        arachne_thread_id id;
        void *argument = (void *)(intptr_t)fd;
        if (is_pthreads ? pthread_create(&pthread, NULL, converse, argument) || pthread_detach(pthread)
                        : arachne_thread_spawn(&id, NULL, converse, argument) || arachne_thread_detach(&id))
            abort();
    }
    return 1;
}
