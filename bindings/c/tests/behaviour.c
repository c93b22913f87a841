/* What rds.h promises, against the daemon at $RDS_SOCKET. */
#include <errno.h>
#include <linux/rds.h> /* A program may use both: no name may clash. */
#include <poll.h>
#include <pthread.h>
#include <rds.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                   \
    do {                                                                                   \
        if (!(condition)) {                                                                \
            fprintf(stderr, "line %d: %s\nerrno %d: %s\n", __LINE__, #condition, errno,    \
                    rds_last_error());                                                     \
            exit(1);                                                                       \
        }                                                                                  \
    } while (0)
#define FAILS(call, expected) CHECK((errno = 0, (call) == -1 && errno == (expected)))
#define AT(addr) &(addr).sa, sizeof(addr)
#define SAME(x, y) (memcmp(&(x), &(y), sizeof(rds_addr)) == 0)
#define SAYS(words) (strstr(rds_last_error(), words) != NULL)

static rds_socket *a, *b;
static rds_addr at_a, at_b, from;
static rds_message message;
static char buf[RDS_MAX_DATAGRAM + 1];

static int readable(rds_socket *socket, int timeout_ms) {
    struct pollfd watched = {.fd = rds_fd(socket), .events = POLLIN};
    return poll(&watched, 1, timeout_ms);
}

static uint32_t receive(rds_socket *socket) {
    CHECK(rds_receive(socket, buf, sizeof buf, &message, sizeof message) == 0);
    return message.kind;
}

static void keep(const rds_report *report, void *kept) { *(rds_report *)kept = *report; }

static void datagrams_arrive_whole_or_stay_queued(void) {
    char text[RDS_ADDR_TEXT_SIZE];
    FAILS(rds_send(a, "x", 1), ENOTCONN);
    CHECK(rds_connect(a, rds_addr_text(&at_b, text, sizeof text)) == 0);
    CHECK(rds_send(a, "hello", 5) == 5 && rds_sendto(a, NULL, 0, AT(at_b)) == 0);
    CHECK(rds_sendto_name(a, buf, RDS_MAX_DATAGRAM, text) == RDS_MAX_DATAGRAM);
    FAILS(rds_send(a, buf, RDS_MAX_DATAGRAM + 1), EMSGSIZE);

    FAILS(rds_recvfrom(b, buf, 4, NULL), EMSGSIZE);
    CHECK(rds_next_len(b) == 5 && rds_peekfrom(b, buf, 5, NULL) == 5);
    CHECK(rds_recvfrom(b, buf, 5, &from) == 5 && !memcmp(buf, "hello", 5) && SAME(from, at_a));
    CHECK(rds_next_len(b) == 0 && rds_recvfrom(b, NULL, 0, NULL) == 0);
    CHECK(receive(b) == RDS_DATAGRAM && message.len == RDS_MAX_DATAGRAM);
    CHECK(message.id == rds_id(a) && message.group.sa.sa_family == AF_UNSPEC);
}

static void bad_arguments_are_errors(void) {
    CHECK(!rds_bind(ntohs(at_a.v4.sin_port)) && errno == EADDRINUSE && SAYS("in use by pid"));
    CHECK(!rds_bind(77) && errno == EACCES && SAYS("may not bind port 77"));
    CHECK(!rds_bind_at("absent.sock", 0) && errno == ENOENT && SAYS("start `rdsd`"));
    FAILS(rds_sendto(NULL, "x", 1, AT(at_b)), EINVAL);
    CHECK(SAYS("`socket` is NULL") && errno == EINVAL);
    FAILS(rds_sendto(a, NULL, 1, AT(at_b)), EINVAL);
    FAILS(rds_sendto(a, "x", (size_t)-1, AT(at_b)), EMSGSIZE);
    FAILS(rds_sendto(a, "x", 1, NULL, sizeof at_b), EINVAL);
    FAILS(rds_sendto(a, "x", 1, &at_b.sa, 4), EINVAL);
    FAILS(rds_sendto(a, "x", 1, AT(from)), EAFNOSUPPORT);
    FAILS(rds_sendto_name(a, "x", 1, NULL), EINVAL);
    FAILS(rds_sendto_name(a, "x", 1, "service/\xff"), EINVAL);
    FAILS(rds_recvfrom(a, NULL, 1, NULL), EINVAL);
    FAILS(rds_receive(a, buf, 1, &message, sizeof &message), EINVAL);
    FAILS(rds_take_report(a, NULL, sizeof(rds_report)), EINVAL);
    FAILS(rds_local_addr(a, NULL), EINVAL);
    FAILS(rds_join_group(a, NULL), EINVAL);
    FAILS(rds_fd(NULL), EINVAL);
    CHECK(!rds_addr_text(&at_a, buf, 5) && errno == ENOSPC);
    CHECK(rds_close(NULL) == 0);
}

static void options_are_kept_and_obeyed(void) {
    int64_t value;
    for (int option = RDS_OPT_RECV_TIMEOUT_MS; option <= RDS_OPT_RECV_BUFFER; option++)
        CHECK(rds_set_option(a, option, 5000 + option) == 0);
    for (int option = RDS_OPT_RECV_TIMEOUT_MS; option <= RDS_OPT_RECV_BUFFER; option++)
        CHECK(rds_get_option(a, option, &value) == 0 && value == 5000 + option);
    CHECK(rds_get_option(b, RDS_OPT_RECV_TIMEOUT_MS, &value) == 0 && value == -1);
    FAILS(rds_set_option(a, 999, 0), ENOPROTOOPT);
    FAILS(rds_set_option(a, RDS_OPT_SEND_BUFFER, -1), EINVAL);
    CHECK(rds_set_option(a, RDS_OPT_RECV_TIMEOUT_MS, 1) == 0);
    FAILS(rds_next_len(a), ETIMEDOUT);
}

static void a_program_built_for_a_later_version_works(void) {
    struct { rds_send_options known; uint64_t later; } options = {{.destination = NULL}, 1};
    struct { rds_message known; uint64_t later; } larger = {.later = 7};
    options.known.addr = &at_b.sa;
    options.known.addr_len = sizeof at_b;
    FAILS(rds_send_with(a, "x", 1, &options.known, sizeof options, NULL), E2BIG);
    options.later = 0;
    CHECK(rds_send_with(a, "x", 1, &options.known, sizeof options, NULL) == 1);
    CHECK(rds_receive(b, buf, 1, &larger.known, sizeof larger) == 0);
    CHECK(larger.known.len == 1 && larger.later == 0);
    /* These sizes are the ABI: every later library must accept them. */
    CHECK(sizeof(rds_message) == 136 && sizeof(rds_report) == 336 && sizeof(rds_addr) == 28);
}

static void undelivered_datagrams_are_reported(void) {
    rds_report report;
    rds_datagram_id id;
    rds_send_options pinned = {.addr = &at_b.sa, .addr_len = sizeof at_b, .pinned_to = rds_id(a)};
    CHECK(rds_sendto(a, "x", 1, AT(at_b)) == 1 && rds_flush(a, -1, NULL, NULL) == 0);
    CHECK(rds_send_with(a, "x", 1, &pinned, sizeof pinned, &id) == 1);
    CHECK(rds_flush_to(a, AT(at_a), -1, NULL, NULL) == 0);
    FAILS(rds_flush(a, -1, keep, &report), ECONNREFUSED);
    CHECK(report.fate == RDS_FATE_REFUSED && report.refusal == RDS_REFUSAL_OTHER_SOCKET);
    CHECK(report.first == id.sequence && report.count == 1 && SAME(report.destination, at_b));

    CHECK(rds_close(b) == 0 && rds_sendto(a, "x", 1, AT(at_b)) == 1);
    b = NULL;
    while (rds_take_report(a, &report, sizeof report) == 0) CHECK(readable(a, -1) == 1);
    CHECK(report.refusal == RDS_REFUSAL_NO_SOCKET && strstr(report.text, "no socket is bound"));
}

static int congest(void) {
    int sent = 0;
    CHECK(rds_set_option(a, RDS_OPT_NONBLOCKING, 1) == 0);
    CHECK(rds_set_option(a, RDS_OPT_SEND_BUFFER, 4096) == 0);
    do {
        while (rds_sendto(a, buf, 65536, AT(at_b)) > 0) sent++;
        CHECK(errno == EAGAIN && sent < 2000);
    } while (rds_wait_for_room(a, AT(at_b), 200) == 0);
    CHECK(errno == ETIMEDOUT);
    return sent;
}

static void the_descriptor_tells_of_input_and_room(void) {
    CHECK(readable(b, 0) == 0);
    int sent = congest();
    FAILS(rds_recvfrom(a, buf, 1, NULL), EAGAIN);
    CHECK(readable(b, -1) == 1);
    while (sent--) CHECK(rds_recvfrom(b, buf, sizeof buf, NULL) == 65536);
    while (rds_take_room(a, &from) == 0) CHECK(readable(a, -1) == 1);
    CHECK(SAME(from, at_b));
}

static void waiting_datagrams_can_be_cancelled(void) {
    rds_report report;
    congest();
    FAILS(rds_flush(a, 0, NULL, NULL), ETIMEDOUT);
    CHECK(rds_cancel_sent_to(a, AT(at_b)) == 0);
    FAILS(rds_flush_to(a, AT(at_b), -1, keep, &report), EIO);
    CHECK(report.fate == RDS_FATE_CANCELLED);
}

static void a_datagram_that_waits_past_its_time_expires(void) {
    rds_report report;
    rds_datagram_id id;
    rds_send_options brief = {.addr = &at_b.sa, .addr_len = sizeof at_b, .time_to_live_ms = 1};
    congest();
    CHECK(rds_set_option(a, RDS_OPT_SEND_BUFFER, 1 << 20) == 0);
    CHECK(rds_send_with(a, "x", 1, &brief, sizeof brief, &id) == 1);
    while (rds_take_report(a, &report, sizeof report) == 0) CHECK(readable(a, 30000) == 1);
    CHECK(report.fate == RDS_FATE_EXPIRED && report.first == id.sequence);
}

static void services_and_groups_are_destinations(void) {
    FAILS(rds_sendto_name(a, "x", 1, "service/db"), ENOENT);
    CHECK(rds_register_service(b, "db") == 0);
    FAILS(rds_register_service(a, "db"), EADDRINUSE);
    CHECK(rds_resolve(a, "service/db", &from) == 0 && SAME(from, at_b));
    CHECK(rds_unregister_service(b, "db") == 0 && rds_register_service(a, "db") == 0);

    CHECK(rds_watch_cluster(a, 1) == 0 && rds_join_group(b, "all") == 0);
    while (receive(a) != RDS_EVENT_GROUP_CREATED) {}
    CHECK(!strcmp(message.name, "all"));
    from = message.group;
    CHECK(rds_sendto(a, "x", 1, AT(from)) == 1);
    CHECK(receive(b) == RDS_DATAGRAM && SAME(message.group, from));
    CHECK(rds_leave_group(b, "all") == 0 && receive(a) == RDS_EVENT_GROUP_DELETED);
}

static void watches_give_events(void) {
    uint64_t id = rds_id(b);
    CHECK(rds_watch_peer(a, AT(at_b), 1) == 0 && receive(a) == RDS_EVENT_PEER_UP);
    CHECK(message.addr.v4.sin_addr.s_addr == at_b.v4.sin_addr.s_addr);
    CHECK(rds_watch_peer(a, AT(at_b), 0) == 0 && rds_watch_socket(a, AT(at_b), id, 1) == 0);
    CHECK(rds_close(b) == 0);
    b = NULL;
    while (message.kind != RDS_EVENT_SOCKET_CLOSED)
        if (rds_take_event(a, &message, sizeof message) == 0) CHECK(readable(a, -1) == 1);
    CHECK(message.id == id && SAME(message.addr, at_b));
}

static void *fail_otherwise(void *unused) {
    CHECK(!*rds_last_error() && rds_join_group(a, NULL) == -1 && SAYS("`name`"));
    return unused;
}

static void each_thread_has_its_own_last_error(void) {
    pthread_t thread;
    FAILS(rds_fd(NULL), EINVAL);
    CHECK(!pthread_create(&thread, NULL, fail_otherwise, NULL) && !pthread_join(thread, NULL));
    CHECK(SAYS("`socket`"));
}

static void ignore(int signal) { (void)signal; }

static void a_signal_ends_a_wait_and_a_child_has_no_socket(void) {
    int status;
    if (fork() == 0) _exit(rds_sendto(a, "x", 1, AT(at_b)) == -1 && errno == EBADF ? 0 : 1);
    CHECK(wait(&status) > 0 && status == 0);
    struct itimerval often = {{0, 20000}, {0, 20000}}, never = {{0, 0}, {0, 0}};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &often, NULL);
    FAILS(rds_next_len(b), EINTR);
    setitimer(ITIMER_REAL, &never, NULL);
}

#define CASE(name) {#name, name}
static const struct { const char *name; void (*run)(void); } cases[] = {
    CASE(datagrams_arrive_whole_or_stay_queued),
    CASE(bad_arguments_are_errors),
    CASE(options_are_kept_and_obeyed),
    CASE(a_program_built_for_a_later_version_works),
    CASE(undelivered_datagrams_are_reported),
    CASE(the_descriptor_tells_of_input_and_room),
    CASE(waiting_datagrams_can_be_cancelled),
    CASE(a_datagram_that_waits_past_its_time_expires),
    CASE(services_and_groups_are_destinations),
    CASE(watches_give_events),
    CASE(each_thread_has_its_own_last_error),
    CASE(a_signal_ends_a_wait_and_a_child_has_no_socket),
};

int main(void) {
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        fprintf(stderr, "%s\n", cases[i].name);
        memset(&from, 0, sizeof from);
        CHECK((a = rds_bind(0)) && (b = rds_bind(0)));
        CHECK(rds_local_addr(a, &at_a) == 0 && rds_local_addr(b, &at_b) == 0);
        cases[i].run();
        CHECK(rds_close(a) == 0 && rds_close(b) == 0);
    }
    return 0;
}
