// Load for a room. Arguments: the seconds, how many clients talk, and the descriptors of all the open WebSockets.
//
// A talker sends its next message when its last one has come back. Every client must get every message, in order, as
// {"id":7,"text":"003 ..."}, where 003 is the talker. The summary is a line of JSON.

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { TEXT = 0x81, PING = 0x89, PONG = 0x8a, MOST_WAITS = 1 << 22 };

static struct client {
    int descriptor, held;
    long heard, last_id;
    double sent_at;
    unsigned char buffer[1 << 16];
} *clients;
static float waits[MOST_WAITS];
static long sent, answered, heard;
static double end;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void expect(int condition, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "%s\n", complaint);
    exit(1);
}

static void send_frame(struct client *client, int kind, const void *payload, int size) {
    unsigned char frame[131] = {kind, 0x80 | size, 0x12, 0x34, 0x56, 0x78};
    for (int at = 0; at < size; at++) frame[6 + at] = ((const unsigned char *)payload)[at] ^ frame[2 + at % 4];
    expect(write(client->descriptor, frame, 6 + size) == 6 + size, "a message could not be sent");
}

static void talk(struct client *client) {
    char text[80];
    int size = snprintf(text, sizeof text, "%03d says that it is a fine day for a walk", (int)(client - clients));
    client->sent_at = now();
    send_frame(client, TEXT, text, size);
    sent++;
}

static void hear(struct client *client, char *message) {
    char *rest;
    long id = strtol(message + strlen("{\"id\":"), &rest, 10);
    expect(!strncmp(rest, ",\"text\":\"", 9), "a message has the wrong form");
    expect(!client->heard++ || id == client->last_id + 1, "a message was skipped, or came out of order");
    client->last_id = id;
    heard++;
    if (atoi(rest + 9) != client - clients) return;
    waits[answered++ % MOST_WAITS] = now() - client->sent_at;
    if (now() < end) talk(client);
}

static void receive(struct client *client) {
    long count = read(client->descriptor, client->buffer + client->held, sizeof client->buffer - 1 - client->held);
    expect(count > 0, "a client was dropped");
    unsigned char *frame = client->buffer, *last = frame + client->held + count;
    for (; last - frame >= 2 && last - frame >= 2 + frame[1]; frame += 2 + frame[1]) {
        expect((frame[0] == TEXT || frame[0] == PING) && frame[1] < 126, "a frame was no short text and no ping");
        if (frame[0] == PING) send_frame(client, PONG, frame + 2, frame[1]);
        else hear(client, (char *)frame + 2);
    }
    client->held = last - frame;
    memmove(client->buffer, frame, client->held);
}

static int ascending(const void *one, const void *other) {
    return (*(float *)one > *(float *)other) - (*(float *)one < *(float *)other);
}

int main(int count, char **words) {
    int size = count - 3, talkers = atoi(words[2]);
    struct pollfd *polled = calloc(size, sizeof *polled);
    clients = calloc(size, sizeof *clients);
    for (int at = 0; at < size; at++) {
        polled[at].fd = clients[at].descriptor = atoi(words[3 + at]);
        polled[at].events = POLLIN;
    }
    double started = now();
    end = started + atof(words[1]);
    for (int at = 0; at < talkers; at++) talk(&clients[at]);
    while (heard < sent * size) {
        expect(poll(polled, size, 30000) > 0, "nothing came for 30 s");
        for (int at = 0; at < size; at++)
            if (polled[at].revents) receive(&clients[at]);
    }
    double seconds = now() - started, busy = (double)clock() / CLOCKS_PER_SEC / seconds;
    long kept = answered < MOST_WAITS ? answered : MOST_WAITS;
    qsort(waits, kept, sizeof *waits, ascending);
    printf("{\"messages\": %ld, \"seconds\": %f, \"p99\": %f, \"busy\": %f}\n", sent, seconds, waits[kept * 99 / 100], busy);
}
