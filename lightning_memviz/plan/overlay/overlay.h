/* Gives a process and its children a private view of the file system. docs/code.md describes it.
 *
 * It takes the place of the C library's functions that have a path. Real files are read where they are. What is
 * written goes to a folder of the plan's, the upper layer, at the same path below it.
 *
 * - A folder there with the sticky bit is partial: the real folder's other entries show through it.
 * - Any other folder there is complete. A folder is completed when it is listed, or when it loses an entry.
 * - A reference is a symbolic link that stands for a real file, so that neither of those steps copies anything.
 *
 * All state is in that folder, so processes share it. Most of this also runs between vfork and exec, so it uses no heap.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REFERENCE "/.//" /* how the target of one begins */
#define SMALL_FILE ((off_t)4 << 20) /* it is copied as soon as it is opened for writing */
#define LARGEST_COPY ((off_t)2 << 30)

/* The names differ in C, so that no declaration or macro of the C library's gets in the way. */
#define EXPORT(name, parameters) \
    __attribute__((visibility("default"))) long overlay_##name parameters __asm__(#name); \
    long overlay_##name parameters
#define ALIAS(name, of) __attribute__((visibility("default"), alias(#of))) long overlay_##name() __asm__(#name);
#define EXPORT64(name, parameters) ALIAS(name##64, name) EXPORT(name, parameters)
#define NEXT(name) ({ \
    static long (*next)(long, long, long, long, long, long); \
    next ? next : (next = dlsym(RTLD_NEXT, #name)); \
})
#define CALL_SIX(function, a, b, c, d, e, f, ...) function((long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define CALL_NEXT(name, ...) CALL_SIX(NEXT(name), __VA_ARGS__, 0, 0, 0, 0, 0)

/* Those that go straight to the kernel. */
#define raw_at(name, ...) syscall(SYS_##name, AT_FDCWD, __VA_ARGS__)
#define raw_lstat(path, status) raw_at(newfstatat, path, status, AT_SYMLINK_NOFOLLOW)
#define raw_open(path, flags, mode) raw_at(openat, path, (flags) | O_CLOEXEC, mode)

enum where {
    MISSING, /* from the view */
    LOWER,   /* a real entry, which must not change */
    UPPER,
    DIRECT, /* at its real path, which may be written: it need not exist */
};

struct place {
    char view[PATH_MAX];   /* the absolute path that the script sees, with no link in it */
    char actual[PATH_MAX]; /* where it is. If it is missing, that is where it would be made. */
    enum where where;
    struct stat status; /* all zero if there is nothing */
};

/* layers.c */
const char *plans_folder(void);
int upper_path(const char *view, char *upper);
const char *strip_upper(char *path);
int is_direct(const char *view);
int is_allowed(const char *view);
int starts_a_layer(const char *view);
int holds_a_layer(const char *path);
void record(char kind, const char *view);

/* lookup.c */
int path_of_descriptor(int descriptor, char *path);
int find(int folder, const char *path, int follows, struct place *place);
const char *actual_path(int folder, const char *path, int follows, struct place *place);

/* changes.c */
int make_parents(const struct place *place);
int complete(const char *view);
int copy_up(struct place *place, int with_content);
int prepare_new(int folder, const char *path, struct place *place);
int remove_entry(int folder, const char *path, int flags);
int rename_entry(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);
int link_entry(int from_folder, const char *from, int to_folder, const char *to, int flags);

/* programs.c */
const char *scripts_line(void);

/* open.c, large_files.c */
long open_in_view(int folder, const char *path, int flags, mode_t mode);
long open_large(const struct place *place, int flags);
long with_first_identity(long result, struct stat *status);

static inline int failure(int error) { errno = error; return -1; }
