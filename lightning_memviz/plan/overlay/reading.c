/* The calls that look at a path and change nothing. */
#include "overlay.h"

/* Declares `actual`, or returns `failed`. A null path is the kernel's to refuse. */
#define LOCATE(folder, path, follows, failed) \
    struct place place; \
    const char *actual = path ? actual_path(folder, path, follows, &place) : NULL; \
    if (path && !actual) return failed
#define FOLLOWS(flags) !((flags) & AT_SYMLINK_NOFOLLOW)
#define READS(name, follows) \
    EXPORT(name, (const char *path, long a, long b, long c)) { \
        LOCATE(AT_FDCWD, path, follows, -1); \
        return CALL_NEXT(name, actual, a, b, c); \
    }

EXPORT64(fstatat, (int folder, const char *path, struct stat *status, int flags)) {
    LOCATE(folder, path, FOLLOWS(flags), -1);
    return with_first_identity(syscall(SYS_newfstatat, folder, actual, status, flags), status);
}
EXPORT64(fstat, (int file, struct stat *status)) { return with_first_identity(syscall(SYS_fstat, file, status), status); }
EXPORT64(stat, (const char *path, struct stat *status)) { return overlay_fstatat(AT_FDCWD, path, status, 0); }
EXPORT64(lstat, (const char *path, struct stat *status)) { return overlay_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW); }
/* What programs call that were built for a C library before 2.33, as most wheels are. */
EXPORT64(__fxstat, (int version, int file, struct stat *status)) { return overlay_fstat(file, status); }
EXPORT64(__xstat, (int version, const char *path, struct stat *status)) { return overlay_stat(path, status); }
EXPORT64(__lxstat, (int version, const char *path, struct stat *status)) { return overlay_lstat(path, status); }
EXPORT64(__fxstatat, (int version, int folder, const char *path, struct stat *status, int flags)) {
    return overlay_fstatat(folder, path, status, flags);
}
#ifdef SYS_statx
EXPORT(statx, (int folder, const char *path, int flags, unsigned mask, void *status)) {
    LOCATE(folder, path, FOLLOWS(flags), -1);
    return syscall(SYS_statx, folder, actual, flags, mask, status);
}
#endif

EXPORT(faccessat, (int folder, const char *path, int mode, int flags)) {
    LOCATE(folder, path, FOLLOWS(flags), -1);
    return CALL_NEXT(faccessat, folder, actual, mode, flags);
}
EXPORT(readlinkat, (int folder, const char *path, char *target, size_t size)) {
    LOCATE(folder, path, 0, -1);
    return syscall(SYS_readlinkat, folder, actual, target, size);
}
EXPORT(readlink, (const char *path, char *target, size_t size)) { return overlay_readlinkat(AT_FDCWD, path, target, size); }

READS(access, 1) READS(eaccess, 1) READS(euidaccess, 1) READS(pathconf, 1)
READS(statfs, 1) READS(statfs64, 1) READS(statvfs, 1) READS(statvfs64, 1)
READS(getxattr, 1) READS(lgetxattr, 0) READS(listxattr, 1) READS(llistxattr, 0)

EXPORT(realpath, (const char *path, char *resolved)) {
    if (!path || !*path) return errno = path ? ENOENT : EINVAL, 0;
    LOCATE(AT_FDCWD, path, 1, 0);
    if (!strncmp(place.view, "/proc/", 6)) return CALL_NEXT(realpath, actual, resolved ? resolved : malloc(PATH_MAX));
    if (!place.status.st_mode) return errno = ENOENT, 0;
    const char *view = *place.view ? place.view : "/";
    return (long)(resolved ? strcpy(resolved, view) : strdup(view));
}
ALIAS(__realpath_chk, realpath)
EXPORT(canonicalize_file_name, (const char *path)) { return overlay_realpath(path, NULL); }

/* ---- Folders */

EXPORT(opendir, (const char *path)) {
    int folder = open_in_view(AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_DIRECTORY | O_CLOEXEC, 0);
    return folder < 0 ? 0 : (long)fdopendir(folder);
}

/* A link may be a reference, so the caller must ask what it is. */
EXPORT64(readdir, (DIR *folder)) {
    struct dirent64 *entry = (void *)CALL_NEXT(readdir64, folder);
    if (entry && entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN;
    return (long)entry;
}

/* The real folder if there is one, so that a program without this library finds the real files. */
EXPORT(chdir, (const char *path)) {
    LOCATE(AT_FDCWD, path, 1, -1);
    return S_ISDIR(place.status.st_mode) && *path && !syscall(SYS_chdir, place.view) ? 0 : syscall(SYS_chdir, actual);
}

EXPORT(getcwd, (char *buffer, size_t size)) {
    char path[PATH_MAX];
    if (path_of_descriptor(AT_FDCWD, path)) return 0;
    if (strlen(strip_upper(path)) >= size && (buffer || size)) return errno = ERANGE, 0;
    return (long)strcpy(buffer ? buffer : malloc(size ? size : strlen(path) + 1), path);
}
ALIAS(__getcwd_chk, getcwd)
