/* Drops each signal to a process outside the plan. Launch scripts often begin with `pkill python`. */
#include "overlay.h"

static int open_in_proc(pid_t process, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    return raw_open(path, O_RDONLY, 0);
}

static int has_our_variable(pid_t process) {
    char wanted[PATH_MAX + 32], text[2 * sizeof wanted];
    size_t length = snprintf(wanted, sizeof wanted, "MEMVIZ_OVERLAY=%s/", plans_folder());
    int file = open_in_proc(process, "environ"), is_there = 0;
    ssize_t size;
    for (off_t at = 0; !is_there && (size = pread(file, text, sizeof text, at)) > 0; at += sizeof wanted)
        is_there = memmem(text, size, wanted, length) != NULL;
    close(file);
    return is_there;
}

/* It is 0 if there is no such process. */
static pid_t parent_of(pid_t process) {
    char text[512] = "";
    int file = open_in_proc(process, "stat");
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    const char *after_name = size > 0 ? strrchr(text, ')') : NULL;
    return after_name ? atoi(after_name + strlen(") S ")) : 0;
}

/* The ancestors count, since a process shows no environment while it starts, or once it has set its title. */
static int is_of_the_plan(pid_t process) {
    for (; process > 0; process = parent_of(process))
        if (process == getpid() || has_our_variable(process)) return 1;
    return 0;
}

/* `target` is what `kill` takes. A group belongs to whoever its leader does. */
static int is_dropped(pid_t target, int number) {
    if (!*plans_folder() || !number || !target || target == -getpgrp()) return 0;
    pid_t process = abs(target);
    int is_gone = syscall(SYS_kill, process, 0) < 0 && errno == ESRCH;
    if (target != -1 && (is_gone || is_of_the_plan(process))) return 0;
    char name[16];
    snprintf(name, sizeof name, "%d", process);
    record('K', name);
    return 1;
}

EXPORT(kill, (pid_t target, int number)) { return is_dropped(target, number) ? 0 : CALL_NEXT(kill, target, number); }
EXPORT(killpg, (pid_t group, int number)) { return is_dropped(-group, number) ? 0 : CALL_NEXT(killpg, group, number); }
EXPORT(sigqueue, (pid_t target, int number, void *value)) {
    return is_dropped(target, number) ? 0 : CALL_NEXT(sigqueue, target, number, value);
}
