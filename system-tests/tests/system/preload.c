/* Calls that Python cannot make. Built with _FORTIFY_SOURCE=2. With an argument, it overruns. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* Unknown to the compiler, which therefore calls the checking functions. */
static volatile size_t one = 1;

static int bound_to_itself(void) {
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof name;
    int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
    assert(bind(fd, (void *)&name, len) == 0 && getsockname(fd, (void *)&name, &len) == 0);
    assert(connect(fd, (void *)&name, len) == 0);
    return fd;
}

static void works(int fd) {
    char byte[1];
    struct pollfd asked[1] = {{.fd = fd, .events = POLLIN}};
    assert(poll(asked, one, 1) == 0);
    assert(send(fd, "a", 1, 0) == 1 && send(fd, "b", 1, 0) == 1 && send(fd, "c", 1, 0) == 1);
    assert(ppoll(asked, one, NULL, NULL) == 1 && asked->revents == POLLIN);
    assert(read(fd, byte, one) == 1 && *byte == 'a');
    assert(recv(fd, byte, one, 0) == 1 && *byte == 'b');
    assert(recvfrom(fd, byte, one, 0, NULL, NULL) == 1 && *byte == 'c');
}

static void succeeds(pid_t child) {
    int status;
    assert(waitpid(child, &status, 0) == child && status == 0);
}

static void children_leave_it_alone(int fd) {
    pid_t child = vfork();
    if (child == 0) {
        dup2(fd, 0);
        close(fd);
        close_range(3, ~0u, 0);
        execlp("true", "true", NULL);
        _exit(1);
    }
    succeeds(child);
    works(fd);
    assert(send(0, "x", 1, 0) == -1 && errno == ENOTSOCK);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addclose(&actions, fd);
    assert(posix_spawnp(&child, "true", &actions, NULL, (char *[]){"true", NULL}, environ) == 0);
    succeeds(child);
    assert(system("true") == 0);
    works(fd);
}

static void ranges_close_only_the_programs_own(int kept) {
    int closed = bound_to_itself(), file = open("/dev/null", O_RDONLY);
    struct sockaddr_in name;
    socklen_t len = sizeof name;
    assert(getsockname(closed, (void *)&name, &len) == 0);
    assert(close_range(kept + 1, ~0u, 0) == 0);
    assert(fcntl(file, F_GETFD) == -1 && send(closed, "x", 1, 0) == -1 && errno == EBADF);
    assert(bind(socket(AF_RDS, SOCK_SEQPACKET, 0), (void *)&name, len) == 0);
    works(kept);
    closefrom(kept + 1);
    assert(close_range(kept, ~0u, CLOSE_RANGE_CLOEXEC) == 0);
    works(kept);
}

int main(int count, char **arguments) {
    alarm(30);
    int fd = bound_to_itself();
    one = count;
    if (arguments[1]) {
        char byte[1];
        return recv(fd, byte, one, MSG_DONTWAIT);
    }
    works(fd);
    assert(accept4(fd, NULL, NULL, 0) == -1 && errno == EOPNOTSUPP);
    children_leave_it_alone(fd);
    ranges_close_only_the_programs_own(fd);
}
