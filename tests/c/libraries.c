/* Handlers that block in hiredis and libcurl, as they would on pthreads. No call returns until every
 * handler has made its own, so they cannot run one after another.
 *
 * libraries REDIS_PORT URL [OPTION...] */
#include <arachne.h>
#include <curl/curl.h>
#include <hiredis/hiredis.h>
#include <stdlib.h>
#include <string.h>

#define HANDLERS 16
#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static int redis_port;
static const char *url;

static size_t append(char *bytes, size_t size, size_t count, void *text) {
    CHECK(strlen(text) + size * count < 64);
    strncat(text, bytes, size * count);
    return size * count;
}

static void *handle(void *result) {
    redisContext *redis = redisConnect("127.0.0.1", redis_port);
    CHECK(redis != NULL && redis->err == 0);
    redisReply *reply = redisCommand(redis, "INCR arrived");
    CHECK(reply != NULL);
    long long arrived = reply->integer;
    freeReplyObject(reply);
    for (int left = arrived % HANDLERS == 0 ? HANDLERS : 0; left > 0; left--) {
        freeReplyObject(redisCommand(redis, "RPUSH words spider"));
    }
    reply = redisCommand(redis, "BLPOP words 60");
    CHECK(reply != NULL && reply->elements == 2);
    strcpy(result, reply->element[1]->str);
    arachne_thread_yield();
    freeReplyObject(reply);
    redisFree(redis);

    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 60L);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, result);
    CHECK(curl_easy_perform(curl) == CURLE_OK);
    curl_easy_cleanup(curl);
    return NULL;
}

int main(int argc, const char **argv) {
    CHECK(curl_global_init(CURL_GLOBAL_ALL) == 0 && arachne_init(&argc, argv) == 0 && argc == 3);
    redis_port = atoi(argv[1]);
    url = argv[2];
    arachne_thread_id threads[HANDLERS];
    static char results[HANDLERS][64];
    for (int at = 0; at < HANDLERS; at++) {
        CHECK(arachne_thread_spawn(&threads[at], NULL, handle, results[at]) == 0);
    }
    for (int at = 0; at < HANDLERS; at++) {
        CHECK(arachne_thread_join_result(&threads[at], NULL) == 0 && puts(results[at]) >= 0);
    }
    arachne_shutdown();
    arachne_wait_termination();
    return 0;
}
