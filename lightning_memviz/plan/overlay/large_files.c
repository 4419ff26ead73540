/* A large real file that is opened to read and write is in truth opened to read. It is copied at the first write. */
#include "overlay.h"
#include <signal.h>
#include <sys/mman.h>

/* The mark stays with the descriptor through dup, fork and exec. It has no effect on a regular file. */
#define MARK (SIGRTMAX - 3)
#define MAX_MAPPINGS 1024

/* The script's name for each file that it renamed before it opened it. A descriptor tells only the real one. */
static struct { char *real, *view; } renamed[MAX_MAPPINGS];
static unsigned renamed_count;

long open_large(const struct place *place, int flags) {
    long descriptor = raw_at(openat, place->actual, flags & ~(O_ACCMODE | O_CREAT), 0);
    if (descriptor >= 0) syscall(SYS_fcntl, descriptor, F_SETSIG, MARK);
    if (strcmp(place->actual, place->view)) {
        unsigned at = __sync_fetch_and_add(&renamed_count, 1) % MAX_MAPPINGS;
        renamed[at].view = strdup(place->view);
        renamed[at].real = strdup(place->actual);
    }
    return descriptor;
}

static int view_of(int descriptor, char *path) {
    if (path_of_descriptor(descriptor, path)) return -1;
    for (unsigned back = 1; back <= renamed_count && back <= MAX_MAPPINGS; back++) {
        unsigned at = (renamed_count - back) % MAX_MAPPINGS;
        if (renamed[at].real && !strcmp(renamed[at].real, path)) return strcpy(path, renamed[at].view), 0;
    }
    return 0;
}

static int is_marked(int descriptor) {
    int error = errno, result = syscall(SYS_fcntl, descriptor, F_GETSIG) == MARK;
    errno = error;
    return result;
}

/* SQLite refuses to write if its file has become another since it was opened. */
static struct { dev_t device; ino_t inode; } copied[MAX_MAPPINGS][2]; /* the copy, and the real file */
static unsigned copied_count;

long with_first_identity(long result, struct stat *status) {
    for (unsigned at = 0; !result && at < copied_count && at < MAX_MAPPINGS; at++)
        if (status->st_dev == copied[at][0].device && status->st_ino == copied[at][0].inode)
            status->st_dev = copied[at][1].device, status->st_ino = copied[at][1].inode;
    return result;
}

/* Puts a copy under the descriptor. */
static int make_writable(int descriptor) {
    char path[PATH_MAX];
    struct place place;
    if (view_of(descriptor, path) || !actual_path(AT_FDCWD, path, 1, &place)) return -1;
    if (place.where == LOWER && copy_up(&place, 1)) return -1;
    record('C', place.view);
    int copy = raw_open(place.actual, O_RDWR | (syscall(SYS_fcntl, descriptor, F_GETFL) & O_APPEND), 0);
    if (copy < 0) return -1;
    for (int side = 0, at = __sync_fetch_and_add(&copied_count, 1) % MAX_MAPPINGS; side < 2; side++) {
        syscall(SYS_fstat, side ? descriptor : copy, &place.status);
        copied[at][side].device = place.status.st_dev, copied[at][side].inode = place.status.st_ino;
    }
    lseek(copy, lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
    dup3(copy, descriptor, syscall(SYS_fcntl, descriptor, F_GETFD) ? O_CLOEXEC : 0);
    return close(copy);
}

/* The call is tried first, so every other file pays nothing. */
#define RETRY(descriptor, call) \
    long result = call; \
    return result < 0 && (errno == EBADF || errno == EINVAL) && is_marked(descriptor) && !make_writable(descriptor) ? call : result
#define WRITES(name) \
    EXPORT(name, (int descriptor, long a, long b, long c)) { RETRY(descriptor, syscall(SYS_##name, descriptor, a, b, c, 0)); }

WRITES(write) WRITES(writev) WRITES(pwrite64) WRITES(pwritev) WRITES(ftruncate) WRITES(fallocate)
ALIAS(pwrite, pwrite64) ALIAS(pwritev64, pwritev) ALIAS(ftruncate64, ftruncate) ALIAS(fallocate64, fallocate)

/* A stream writes through the C library's own calls. */
EXPORT(fdopen, (int descriptor, const char *mode)) {
    return strpbrk(mode, "wa+") && is_marked(descriptor) && make_writable(descriptor) ? 0 : CALL_NEXT(fdopen, descriptor, mode);
}

/* A lock for writing needs a descriptor for writing. */
EXPORT64(fcntl, (int descriptor, int command, long argument)) {
    if (command == F_GETFL && is_marked(descriptor)) return syscall(SYS_fcntl, descriptor, F_GETFL) | O_RDWR;
    RETRY(descriptor, (int)CALL_NEXT(fcntl, descriptor, command, argument));
}

/* ---- A shared mapping of such a file is private. The pages that were changed are saved when it is flushed or closed. */

static struct mapping { char *start, *path, *real; size_t size; off_t offset; } mappings[MAX_MAPPINGS];
static int mapping_count; /* the most that there have been */

static void remember(char *start, size_t size, int descriptor, off_t offset) {
    char path[PATH_MAX], real[PATH_MAX];
    if (view_of(descriptor, path) || path_of_descriptor(descriptor, real) || size > LARGEST_COPY) return;
    for (int at = 0; at < MAX_MAPPINGS; at++) {
        if (!__sync_bool_compare_and_swap(&mappings[at].start, NULL, start)) continue;
        mappings[at] = (struct mapping){start, strdup(path), strdup(real), size, offset};
        for (int count; (count = mapping_count) <= at;) __sync_bool_compare_and_swap(&mapping_count, count, at + 1);
        return;
    }
}

EXPORT64(mmap, (void *wanted, size_t size, int access, int flags, int descriptor, off_t offset)) {
    /* The kernel refuses a private map of a checkpoint that is larger than the memory, though nothing writes to it. */
    if (descriptor >= 0 && (flags & MAP_TYPE) == MAP_PRIVATE) flags |= MAP_NORESERVE;
    long start = syscall(SYS_mmap, wanted, size, access, flags, descriptor, offset);
    if (start != -1 || errno != EACCES || !is_marked(descriptor)) return start;
    start = syscall(SYS_mmap, wanted, size, access, (flags & ~MAP_TYPE) | MAP_PRIVATE | MAP_NORESERVE, descriptor, offset);
    if (start != -1) remember((char *)start, size, descriptor, offset);
    return start;
}

static void save_changed_pages(const struct mapping *mapping) {
    const uint64_t in_use = 3ULL << 62, of_the_file = 1ULL << 61; /* bits of an entry in the page map */
    size_t page = getpagesize();
    uint64_t entries[512];
    int page_map = raw_open("/proc/self/pagemap", O_RDONLY, 0), real = raw_open(mapping->real, O_RDONLY, 0), file = -1;
    for (size_t at = 0, index = 0; at < mapping->size; at += page, index = (index + 1) % 512) {
        if (!index && pread(page_map, entries, sizeof entries, (uintptr_t)(mapping->start + at) / page * 8) <= 0) break;
        if (!(entries[index] & in_use) || entries[index] & of_the_file) continue;
        if (file < 0 && (file = open_in_view(AT_FDCWD, mapping->path, O_WRONLY | O_CLOEXEC, 0)) < 0) break;
        /* Only the bytes that differ, since other processes may fill the rest of the page. */
        char before[page], *now = mapping->start + at;
        long size = pread(real, before, mapping->size - at < page ? mapping->size - at : page, mapping->offset + at);
        for (long first = 0, end; first < size; first = end + 1) {
            for (end = first; end < size && now[end] != before[end];) end++;
            if (end > first) syscall(SYS_pwrite64, file, now + first, end - first, mapping->offset + at + first);
        }
    }
    close(real);
    close(page_map);
    close(file);
}

static struct mapping *mapping_at(char *address) {
    for (struct mapping *each = mappings; each < mappings + mapping_count; each++)
        if (each->start && each->start <= address && address < each->start + each->size) return each;
    return NULL;
}

EXPORT(msync, (char *start, size_t size, int flags)) {
    struct mapping *mapping = mapping_at(start);
    if (mapping) save_changed_pages(mapping);
    return syscall(SYS_msync, start, size, flags);
}

EXPORT(munmap, (char *start, size_t size)) {
    struct mapping *mapping = mapping_at(start);
    if (mapping) {
        save_changed_pages(mapping);
        free(mapping->path);
        free(mapping->real);
        mapping->size = 0;
        __atomic_store_n(&mapping->start, NULL, __ATOMIC_RELEASE);
    }
    return syscall(SYS_munmap, start, size);
}
