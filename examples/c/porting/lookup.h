/* The part of a pthreads server that porting does not change.
 *
 * A client sends a key on a line, and gets back its value from Redis, or "(nil)". Values never change, so
 * the server keeps those that it has seen. Its main thread waits for readable connections, and starts a
 * thread for each request.
 */
#ifndef LOOKUP_H
#define LOOKUP_H

#include <arpa/inet.h>
#include <errno.h>
#include <hiredis/hiredis.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { LONGEST = 256, CACHED = 4096, IDLE_CLIENTS = 64 };

struct connection {
    int fd;
    size_t size;
    char input[LONGEST], key[LONGEST], reply[LONGEST];
};

static int redis_port, epoll;

static void die(const char *what) {
    perror(what);
    exit(1);
}

/* ---- The cache, in which a new value replaces any other that has its place. */

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry {
    char key[LONGEST], reply[LONGEST];
} cache[CACHED];

static struct entry *place_of(const char *key) {
    size_t hash = 0;
    while (*key != '\0') hash = hash * 31 + (unsigned char)*key++;
    return &cache[hash % CACHED];
}

/* Returns false if the key's reply is not in the cache. */
static int ask_cache(struct connection *connection) {
    struct entry *entry = place_of(connection->key);
    pthread_mutex_lock(&cache_lock);
    int is_there = entry->reply[0] != '\0' && strcmp(entry->key, connection->key) == 0;
    if (is_there) strcpy(connection->reply, entry->reply);
    pthread_mutex_unlock(&cache_lock);
    return is_there;
}

static void remember(const struct connection *connection) {
    struct entry *entry = place_of(connection->key);
    pthread_mutex_lock(&cache_lock);
    strcpy(entry->key, connection->key);
    strcpy(entry->reply, connection->reply);
    pthread_mutex_unlock(&cache_lock);
}

/* ---- Redis, through a pool of hiredis's clients, which block in the kernel. */

static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static redisContext *idle[IDLE_CLIENTS];
static size_t idle_count;

static redisContext *take_client(void) {
    pthread_mutex_lock(&pool_lock);
    redisContext *client = idle_count > 0 ? idle[--idle_count] : NULL;
    pthread_mutex_unlock(&pool_lock);
    return client != NULL ? client : redisConnect("127.0.0.1", redis_port);
}

static void return_client(redisContext *client) {
    pthread_mutex_lock(&pool_lock);
    int is_kept = client != NULL && client->err == 0 && idle_count < IDLE_CLIENTS;
    if (is_kept) idle[idle_count++] = client;
    pthread_mutex_unlock(&pool_lock);
    if (!is_kept) redisFree(client);
}

static void *ask_redis(void *argument) {
    struct connection *connection = argument;
    redisContext *client = take_client();
    redisReply *value = client != NULL ? redisCommand(client, "GET %s", connection->key) : NULL;
    if (value == NULL) {
        sprintf(connection->reply, "(error) Redis: %s\n", client != NULL ? client->errstr : "no memory");
    } else if (value->type == REDIS_REPLY_NIL) {
        strcpy(connection->reply, "(nil)\n");
    } else if (value->type != REDIS_REPLY_STRING || value->len > LONGEST - 2 ||
               strcspn(value->str, "\n") != value->len) {
        strcpy(connection->reply, "(error) the value is not a short line\n");
    } else {
        sprintf(connection->reply, "%s\n", value->str);
        remember(connection);
    }
    freeReplyObject(value);
    return_client(client);
    return NULL;
}

/* ---- Connections. Each has one request at a time, since its event does not repeat. */

static void watch(struct connection *connection, int operation) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.ptr = connection};
    if (epoll_ctl(epoll, operation, connection->fd, &event) != 0) die("epoll_ctl");
}

/* Reads once, and answers each whole line. `look_up` fills in a reply, and `send` sends it. */
static void serve(struct connection *connection, void (*look_up)(struct connection *),
                  ssize_t (*send)(int, const void *, size_t)) {
    char *input = connection->input, *newline;
    ssize_t count = recv(connection->fd, input + connection->size, LONGEST - connection->size, MSG_DONTWAIT);
    int is_open = count > 0 || (count < 0 && errno == EAGAIN);
    connection->size += count > 0 ? (size_t)count : 0;
    while (is_open && (newline = memchr(input, '\n', connection->size)) != NULL) {
        sprintf(connection->key, "%.*s", (int)strcspn(input, "\r\n"), input);
        memmove(input, newline + 1, connection->size -= (size_t)(newline + 1 - input));
        look_up(connection);
        is_open = send(connection->fd, connection->reply, strlen(connection->reply)) > 0;
    }
    if (is_open && connection->size < LONGEST) {
        watch(connection, EPOLL_CTL_MOD);
    } else {
        close(connection->fd);
        free(connection);
    }
}

static void accept_one(int listener) {
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection == NULL) die("calloc");
    if ((connection->fd = accept(listener, NULL, NULL)) >= 0) {
        watch(connection, EPOLL_CTL_ADD);
    } else {
        perror("accept");
        free(connection);
        usleep(10000);
    }
}

static int port_from(const char *text) {
    char *rest;
    long port = strtol(text, &rest, 10);
    return rest != text && *rest == '\0' && port >= 0 && port <= 65535 ? (int)port : -1;
}

/* Listens on loopback, and calls `start_thread` for each request, for ever. */
static void run_server(int argc, const char **argv, void (*start_thread)(struct connection *)) {
    if (argc != 3 || port_from(argv[1]) < 0 || (redis_port = port_from(argv[2])) < 0) {
        fprintf(stderr, "usage: %s PORT REDIS_PORT\n", argv[0]);
        exit(2);
    }
    signal(SIGPIPE, SIG_IGN);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port_from(argv[1])),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    struct epoll_event events[64] = {{.events = EPOLLIN}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
        setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes) != 0 ||
        bind(listener, (struct sockaddr *)&address, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
        getsockname(listener, (struct sockaddr *)&address, &size) != 0 || (epoll = epoll_create1(0)) < 0 ||
        epoll_ctl(epoll, EPOLL_CTL_ADD, listener, events) != 0)
        die("listen");
    printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);
    for (;;) {
        int count = epoll_wait(epoll, events, 64, -1);
        for (int at = 0; at < count; at++) {
            if (events[at].data.ptr == NULL) {
                accept_one(listener);
            } else {
                start_thread(events[at].data.ptr);
            }
        }
    }
}

#endif
