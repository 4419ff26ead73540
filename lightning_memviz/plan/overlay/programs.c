/* Starts programs so that the view holds for them too, whatever environment they are given.
 *
 * Some programs do not go through the C library: static ones, and those written in Go. Landlock refuses their writes,
 * and seccomp what Landlock does not guard. Without Landlock they are not started.
 */
#include "overlay.h"
#include <elf.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/prctl.h>

#define MAX_KEPT 32
#define MAX_INTERPRETERS 4 /* as in the kernel */
#define LINE "MEMVIZ_LINE="
#define LANDLOCK_CREATE_RULESET 444

/* ---- The environment */

static const char *kept[MAX_KEPT]; /* our variables as this process got them, each as NAME=value */
static const char *inherited_line = "";
static __thread char own_line[1024];

static int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }
static int is_a_list(const char *entry) { return starts_with(entry, "LD_PRELOAD=") || starts_with(entry, "LD_LIBRARY_PATH="); }
static size_t name_length(const char *entry) { return strcspn(entry, "=") + 1; }

__attribute__((constructor)) static void keep_our_variables(void) {
    int count = 0;
    for (char **each = environ; each && *each && count < MAX_KEPT - 1; each++) {
        if (starts_with(*each, LINE)) inherited_line = strdup(*each + strlen(LINE));
        else if (is_a_list(*each) || starts_with(*each, "MEMVIZ_") || starts_with(*each, "STANDIN_")) kept[count++] = strdup(*each);
    }
}

/* The line of the script's that is connecting, or that started this program. */
const char *scripts_line(void) { return *own_line ? own_line : inherited_line; }
EXPORT(memviz_set_line, (const char *line)) { return snprintf(own_line, sizeof own_line, "%s", line), 0; }

static size_t count_of(char *const *list) {
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

/* Whether a list has the first item of ours. */
static int has_ours(const char *theirs, const char *ours) {
    const char *first = ours + name_length(ours);
    return memmem(theirs, strlen(theirs), first, strcspn(first, ":")) != NULL;
}

static size_t room_for_text(char *const *given) {
    size_t size = sizeof own_line + sizeof LINE;
    for (const char **each = kept; *each; each++) size += is_a_list(*each) ? strlen(*each) + 2 : 0;
    for (size_t at = 0; given && given[at]; at++) size += is_a_list(given[at]) ? strlen(given[at]) : 0;
    return size;
}

static void add_our_variables(char *const *given, const char **result, char *text) {
    size_t count = 0;
    for (size_t at = 0; given && given[at]; at++)
        if (!starts_with(given[at], LINE)) result[count++] = given[at];
    for (const char **each = kept; *each; each++) {
        size_t at = 0, length = name_length(*each);
        while (at < count && strncmp(result[at], *each, length)) at++;
        if (at == count) {
            result[count++] = *each;
        } else if (is_a_list(*each) && !has_ours(result[at], *each)) {
            const char *theirs = result[at] + length;
            result[at] = text;
            text += sprintf(text, *theirs ? "%s:%s" : "%s", *each, theirs) + 1;
        }
    }
    sprintf(text, LINE "%.1000s", scripts_line());
    result[count++] = text;
    result[count] = NULL;
}

/* Declares `environment`, on the stack. */
#define OUR_ENVIRONMENT(given) \
    const char *environment[count_of(given) + MAX_KEPT + 2]; \
    char text[room_for_text(given)]; \
    add_our_variables(given, environment, text)

/* ---- Programs that get around the view */

static int is_written_in_go(int file, const Elf64_Phdr *notes) {
    struct { Elf64_Nhdr header; char name[4]; } note;
    for (size_t at = 0; at < notes->p_filesz && pread(file, &note, sizeof note, notes->p_offset + at) == sizeof note;) {
        if (!strncmp(note.name, "Go", sizeof note.name)) return 1;
        at += sizeof note.header + (note.header.n_namesz + 3) / 4 * 4 + (note.header.n_descsz + 3) / 4 * 4;
    }
    return 0;
}

static int loads_our_library(int file, const Elf64_Ehdr *header) {
    int has_a_loader = 0;
    Elf64_Phdr part;
    if (header->e_ident[EI_CLASS] != ELFCLASS64) return 0;
    for (int at = 0; at < header->e_phnum && pread(file, &part, sizeof part, header->e_phoff + at * sizeof part) > 0; at++) {
        if (part.p_type == PT_NOTE && is_written_in_go(file, &part)) return 0;
        has_a_loader |= part.p_type == PT_INTERP;
    }
    return has_a_loader;
}

static int has_no_new_privileges(void) { return prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) > 0; }

static int gets_around(const char *path, int depth) {
    union { Elf64_Ehdr header; char text[256]; } start = {0};
    struct stat status;
    if (raw_at(faccessat, path, X_OK) || raw_at(newfstatat, path, &status, 0) || !S_ISREG(status.st_mode)) return 0;
    if (status.st_mode & (S_ISUID | S_ISGID) && !has_no_new_privileges()) return 1; /* the loader ignores LD_PRELOAD */
    int file = raw_open(path, O_RDONLY, 0);
    if (file < 0) return 1;
    pread(file, start.text, sizeof start.text - 1, 0);
    int result = !memcmp(start.text, ELFMAG, SELFMAG) && !loads_our_library(file, &start.header);
    close(file);
    if (!starts_with(start.text, "#!") || depth == MAX_INTERPRETERS) return result;
    char *interpreter = start.text + 2 + strspn(start.text + 2, " \t");
    interpreter[strcspn(interpreter, " \t\n")] = 0;
    return gets_around(interpreter, depth + 1);
}

#ifdef __x86_64__
#define ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#endif
#define REFUSE BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
#define REFUSE_CALL(number) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), REFUSE
enum { IO_URING_SETUP = 425, FCHMODAT2 = 452, SETXATTRAT = 463, REMOVEXATTRAT = 466 }; /* newer than some headers */

/* It binds the calling thread, and all that this starts. */
static int refuse_sockets_modes_and_times(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 1, 0), REFUSE,
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE_CALL(SYS_socket), REFUSE_CALL(IO_URING_SETUP), REFUSE_CALL(SYS_truncate), REFUSE_CALL(SYS_utimensat),
        REFUSE_CALL(SYS_fchmod), REFUSE_CALL(SYS_fchmodat), REFUSE_CALL(FCHMODAT2), REFUSE_CALL(SYS_fchown),
        REFUSE_CALL(SYS_fchownat), REFUSE_CALL(SYS_setxattr), REFUSE_CALL(SYS_lsetxattr), REFUSE_CALL(SYS_fsetxattr),
        REFUSE_CALL(SETXATTRAT), REFUSE_CALL(SYS_removexattr), REFUSE_CALL(SYS_lremovexattr),
        REFUSE_CALL(SYS_fremovexattr), REFUSE_CALL(REMOVEXATTRAT),
#ifdef __x86_64__
        REFUSE_CALL(SYS_chmod), REFUSE_CALL(SYS_chown), REFUSE_CALL(SYS_lchown), REFUSE_CALL(SYS_utime),
        REFUSE_CALL(SYS_utimes), REFUSE_CALL(SYS_futimesat),
#endif
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

/* The plan sets both at once, where the kernel has Landlock. */
static int has_landlock(void) { return syscall(LANDLOCK_CREATE_RULESET, NULL, 0, 1) > 0 && has_no_new_privileges(); }

/* ---- Starting one */

struct start {
    const char *path;
    char *const *arguments;
    const char **environment;
    int may_be_a_shell_script; /* with no first line that says so */
    int gets_around;
    pid_t *child; /* the rest is for posix_spawn */
    void *actions, *attributes;
    int spawns, error;
};

/* A real one keeps the path that it was given, since a program may go by its own name. */
static const char *program_at(const char *path, struct place *place) {
    if (!path || !strchr(path, '/') || find(AT_FDCWD, path, 1, place) || place->where == DIRECT) return path;
    return place->where != LOWER || raw_at(faccessat, path, F_OK) ? place->actual : path;
}

static const char *search_path(const char *name, char *found) {
    if (strchr(name, '/')) return name;
    struct stat status;
    for (const char *folder = getenv("PATH") ?: "/bin:/usr/bin", *end;; folder = end + 1) {
        end = strchrnul(folder, ':');
        snprintf(found, PATH_MAX, "%.*s/%s", end > folder ? (int)(end - folder) : 1, end > folder ? folder : ".", name);
        if (!access(found, X_OK) && !stat(found, &status) && S_ISREG(status.st_mode)) return found;
        if (!*end) return name;
    }
}

/* A plan has its own of a cluster's programs, such as srun. They count whatever path the script gives. */
static const char *our_stand_in_for(const char *path, char *ours) {
    const char *name = path ? strrchr(path, '/') : NULL;
    if (!name || !*plans_folder() || *path != '/') return path;
    snprintf(ours, PATH_MAX, "%s/programs%s", plans_folder(), name);
    return name[1] && !raw_at(faccessat, path, X_OK) && !raw_at(faccessat, ours, X_OK) ? ours : path;
}

static void *start_confined(void *given) {
    struct start *start = given;
    if (start->gets_around && (!has_landlock() || refuse_sockets_modes_and_times())) {
        record('P', start->path);
        start->error = EPERM;
        return NULL;
    }
    if (start->gets_around) record('S', start->path);
    if (start->spawns) {
        start->error = CALL_NEXT(posix_spawn, start->child, start->path, start->actions, start->attributes,
                                 start->arguments, start->environment);
        return NULL;
    }
    if (start->may_be_a_shell_script) CALL_NEXT(execvpe, start->path, start->arguments, start->environment);
    else CALL_NEXT(execve, start->path, start->arguments, start->environment);
    start->error = errno;
    return NULL;
}

/* Python and Triton find libraries with `ldconfig -p`, which is static and only reads. */
static int lists_libraries(const struct start *start) {
    const char *name = strrchr(start->path, '/');
    return name && starts_with(name, "/ldconfig") && count_of(start->arguments) == 2 && !strcmp(start->arguments[1], "-p");
}

/* Returns the error's number, or 0 if it has spawned the program. */
static int start_program(struct start start, int searches, char *const *given) {
    char found[PATH_MAX], ours[PATH_MAX];
    struct place place;
    pthread_t thread;
    OUR_ENVIRONMENT(given);
    start.environment = environment;
    start.path = searches ? search_path(start.path, found) : start.path;
    if (searches && !strchr(start.path, '/')) return ENOENT;
    start.path = program_at(our_stand_in_for(start.path, ours), &place);
    start.may_be_a_shell_script = searches;
    start.gets_around = *plans_folder() && !lists_libraries(&start) && gets_around(start.path, 0);
    if (!start.spawns || !start.gets_around) start_confined(&start);
    else if (!(start.error = pthread_create(&thread, NULL, start_confined, &start))) pthread_join(thread, NULL);
    return start.error;
}

static long execute(const char *path, int searches, char *const *arguments, char *const *given) {
    return failure(start_program((struct start){path, arguments}, searches, given));
}

typedef char *const *List;
EXPORT(execve, (const char *path, List arguments, List given)) { return execute(path, 0, arguments, given); }
EXPORT(execvpe, (const char *path, List arguments, List given)) { return execute(path, 1, arguments, given); }
EXPORT(execv, (const char *path, List arguments)) { return execute(path, 0, arguments, environ); }
EXPORT(execvp, (const char *path, List arguments)) { return execute(path, 1, arguments, environ); }
EXPORT(fexecve, (int file, List arguments, List given)) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    return execute(path, 0, arguments, given);
}

#define EXECUTES_A_LIST(name, searches, has_an_environment) \
    EXPORT(name, (const char *path, ...)) { \
        va_list rest; \
        size_t count = 1; \
        for (va_start(rest, path); va_arg(rest, char *);) count++; \
        va_end(rest); \
        char *arguments[count]; \
        va_start(rest, path); \
        for (size_t at = 0; at < count; at++) arguments[at] = va_arg(rest, char *); \
        List given = has_an_environment ? va_arg(rest, List) : environ; \
        va_end(rest); \
        return execute(path, searches, arguments, given); \
    }
EXECUTES_A_LIST(execl, 0, 0) EXECUTES_A_LIST(execlp, 1, 0) EXECUTES_A_LIST(execle, 0, 1)

#define SPAWNS(name, searches) \
    EXPORT(name, (pid_t *child, const char *path, void *actions, void *attributes, List arguments, List given)) { \
        struct start start = {path, arguments, .child = child, .actions = actions, .attributes = attributes, .spawns = 1}; \
        return start_program(start, searches, given); \
    }
SPAWNS(posix_spawn, 0) SPAWNS(posix_spawnp, 1)

/* The child would open this inside the C library. So the file is made ready here, and the child gets its actual path. */
EXPORT(posix_spawn_file_actions_addopen, (void *actions, int descriptor, const char *path, int flags, mode_t mode)) {
    struct place place;
    if (find(AT_FDCWD, path, 1, &place)) return errno;
    int is_a_file = place.where == MISSING || S_ISREG(place.status.st_mode);
    if (is_a_file && ((flags & O_ACCMODE) != O_RDONLY || flags & (O_TRUNC | O_CREAT))) {
        int file = open_in_view(AT_FDCWD, path, (flags & ~O_ACCMODE) | O_WRONLY | O_CLOEXEC, mode);
        if (file < 0 || close(file) || find(AT_FDCWD, path, 1, &place)) return errno;
        flags &= ~O_EXCL;
    }
    return (int)CALL_NEXT(posix_spawn_file_actions_addopen, actions, descriptor, place.actual, flags, mode);
}

/* These two start their shell inside the C library, with this process's own environment. */
static void restore_our_variables(void) {
    OUR_ENVIRONMENT(environ);
    for (const char **each = environment; *each; each++) {
        char name[256];
        snprintf(name, sizeof name, "%.*s", (int)name_length(*each) - 1, *each);
        const char *value = *each + name_length(*each), *present = getenv(name);
        if (strchr(*each, '=') && (!present || strcmp(present, value))) setenv(name, value, 1);
    }
}
EXPORT(system, (const char *command)) { return restore_our_variables(), (int)CALL_NEXT(system, command); }
EXPORT(popen, (const char *command, const char *mode)) { return restore_our_variables(), CALL_NEXT(popen, command, mode); }

/* The loader searches the folders that its caller names. So this must end in a jump, and leave no frame of its own. */
EXPORT(dlopen, (const char *path, int flags)) {
    static __thread struct place *place;
    if (!place) place = malloc(sizeof *place);
    const char *program = path && strchr(path, '$') ? path : program_at(path, place);
    return CALL_NEXT(dlopen, program, flags);
}
