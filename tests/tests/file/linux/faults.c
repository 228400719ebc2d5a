// Preloaded into a worker. Each fault is on while a file of its name is in the directory $FAULTS.

#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int is_on(const char *fault) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    return access(path, F_OK) == 0;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && is_on("clock-back")) time->tv_sec -= 24 * 60 * 60;
    return result;
}

int fsync(int fd) {
    if (is_on("failed-sync")) return errno = EIO, -1;
    if (is_on("stalled-sync")) dprintf(STDOUT_FILENO, "stalled\n");
    while (is_on("stalled-sync")) usleep(1000);
    if (is_on("reported-sync")) dprintf(STDOUT_FILENO, "sync\n");
    return syscall(SYS_fsync, fd);
}

int flock(int fd, int operation) {
    if (operation != LOCK_UN && is_on("failed-flock")) return errno = ENOLCK, -1;
    // A child that never calls exec. It shares the descriptor until the worker's input closes.
    if (operation != LOCK_UN && is_on("fork") && fork() == 0) {
        poll(&(struct pollfd){.fd = STDIN_FILENO}, 1, -1);
        _exit(0);
    }
    return syscall(SYS_flock, fd, operation);
}
