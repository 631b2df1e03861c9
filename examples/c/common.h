/* What the two servers share: a listener, and a protocol of one line each way.
 *
 *   incr      adds one to a shared counter, and replies with its value
 *   sleep MS  replies "ok" after that long
 *   anything else is echoed
 */
#ifndef COMMON_H
#define COMMON_H

#include <arachne.h>
#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_LINE = 1024 };

static void die(const char *what) {
    perror(what);
    exit(1);
}

static void on_stop_signal(int number) {
    (void)number;
    arachne_shutdown();
}

/* Starts Arachne, which takes its own options, and then listens on the port that is left, if any. */
static int start_listening(int argc, const char **argv) {
    if (arachne_init(&argc, argv) != 0) die("arachne_init");
    char *rest = "";
    long port = argc > 1 ? strtol(argv[1], &rest, 10) : 7000;
    if (argc > 2 || *rest != '\0' || port < 0 || port > 65535) {
        fprintf(stderr, "usage: %s [Arachne's options] [PORT]\n", argv[0]);
        exit(2);
    }
    signal(SIGINT, on_stop_signal);
    signal(SIGTERM, on_stop_signal);
    signal(SIGPIPE, SIG_IGN);

    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
        bind(listener, (struct sockaddr *)&address, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &size) != 0)
        die("listen");
    printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);
    return listener;
}

/* Returns false if the reply could not be sent. `line` has no line ending. */
static int answer(int fd, const char *line) {
    static arachne_mutex_t lock = ARACHNE_MUTEX_INITIALIZER;
    static unsigned long counter;
    char reply[LONGEST_LINE + 1];
    unsigned milliseconds;
    int length;
    if (strcmp(line, "incr") == 0) {
        arachne_mutex_lock(&lock);
        length = sprintf(reply, "%lu\n", ++counter);
        arachne_mutex_unlock(&lock);
    } else if (sscanf(line, "sleep %5u", &milliseconds) == 1) {
        arachne_sleep(milliseconds * UINT64_C(1000000));
        length = sprintf(reply, "ok\n");
    } else {
        length = sprintf(reply, "%.*s\n", LONGEST_LINE - 1, line);
    }
    return arachne_write(fd, reply, (size_t)length) == length;
}

/* The input of one connection that has not been answered yet. */
struct input {
    size_t size;
    char bytes[LONGEST_LINE];
};

/* Reads once, and answers each whole line. Returns false when the connection should end. */
static int serve(int fd, struct input *input, int flags) {
    ssize_t count = arachne_recv(fd, input->bytes + input->size, LONGEST_LINE - input->size, flags);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    char *line = input->bytes, *end = line + input->size + count, *newline;
    for (; (newline = memchr(line, '\n', (size_t)(end - line))) != NULL; line = newline + 1) {
        newline[newline > line && newline[-1] == '\r' ? -1 : 0] = '\0';
        if (!answer(fd, line)) return 0;
    }
    input->size = (size_t)(end - line);
    memmove(input->bytes, line, input->size);
    return input->size < LONGEST_LINE;
}

#endif
