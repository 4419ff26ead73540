/* Refuses each connection, but for those to the plan's own processes, look-ups, and what the user has allowed.
 *
 * The processes share what they know through files in the plan's folder:
 * - network/own/ and network/own_datagrams/ have one for each address on which one of them listens,
 * - network/allowed/ one for each host or address of `--allow-host`,
 * - network/names/ one for each address that was looked up, with the name that was asked for.
 */
#include "overlay.h"
#include <arpa/inet.h>
#include <netdb.h>
#include <stddef.h>
#include <sys/un.h>

#define DNS_PORT 53
#define MAX_RENAMED 256

struct address {
    char host[PATH_MAX]; /* in numbers, or the path or name of a Unix socket */
    int port;            /* 0 for a Unix socket */
    int is_ipv6;
};

/* A slash in a name becomes a bar. */
static void shared_file(char *path, const char *folder, const char *name, int port) {
    int start = snprintf(path, PATH_MAX, "%s/network/%s/", plans_folder(), folder);
    snprintf(path + start, PATH_MAX - start, port ? "%.200s:%d" : "%.200s", name, port);
    for (char *slash = path + start; (slash = strchr(slash, '/'));) *slash = '|';
}

static int is_listed(const char *folder, const char *name, int port) {
    char path[PATH_MAX];
    shared_file(path, folder, name, port);
    return !raw_at(faccessat, path, F_OK);
}

static void add_to_list(const char *folder, const char *name, int port, const char *content) {
    char path[PATH_MAX];
    shared_file(path, folder, name, port);
    int file = raw_open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    syscall(SYS_write, file, content, strlen(content));
    close(file);
}

/* Returns 0 for a kind of address that leads to no other program, such as the kernel's netlink. */
static int read_address(const struct sockaddr *given, socklen_t size, struct address *found) {
    *found->host = found->port = found->is_ipv6 = 0;
    if (!given || size <= sizeof(sa_family_t)) return 0;
    if (given->sa_family == AF_UNSPEC || given->sa_family == AF_NETLINK || given->sa_family == AF_ALG) return 0;
    if (given->sa_family == AF_INET) {
        const struct sockaddr_in *four = (const void *)given;
        inet_ntop(AF_INET, &four->sin_addr, found->host, PATH_MAX);
        found->port = ntohs(four->sin_port);
    } else if (given->sa_family == AF_INET6) {
        const struct sockaddr_in6 *six = (const void *)given;
        found->is_ipv6 = !IN6_IS_ADDR_V4MAPPED(&six->sin6_addr);
        if (found->is_ipv6) inet_ntop(AF_INET6, &six->sin6_addr, found->host, PATH_MAX);
        else inet_ntop(AF_INET, six->sin6_addr.s6_addr + 12, found->host, PATH_MAX);
        found->port = ntohs(six->sin6_port);
    } else if (given->sa_family == AF_UNIX) {
        const char *name = ((const struct sockaddr_un *)given)->sun_path;
        int length = size - offsetof(struct sockaddr_un, sun_path);
        if (*name) snprintf(found->host, PATH_MAX, "%.*s", length, name);
        else snprintf(found->host, PATH_MAX, "@%.*s", length - 1, name + 1);
    } else {
        snprintf(found->host, PATH_MAX, "an address of family %d", given->sa_family);
    }
    return 1;
}

static int is_a_path(const struct sockaddr *given, socklen_t size) {
    return given && size > sizeof(sa_family_t) && given->sa_family == AF_UNIX && *given->sa_data;
}

static int option_of(int socket, int level, int name) {
    int value = 0;
    getsockopt(socket, level, name, &value, &(socklen_t){sizeof value});
    return value;
}

/* ---- The plan's own sockets */

static const char *own_folder(int socket) {
    return option_of(socket, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM ? "own_datagrams" : "own";
}

static void note_as_own(int socket) {
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    struct address address;
    if (syscall(SYS_getsockname, socket, &bound, &size) || !read_address((void *)&bound, size, &address)) return;
    add_to_list(own_folder(socket), address.host, address.port, "");
    if (!strcmp(address.host, "::") && !option_of(socket, IPPROTO_IPV6, IPV6_V6ONLY))
        add_to_list(own_folder(socket), "0.0.0.0", address.port, "");
}

/* Only an address of this machine's can be bound. */
static int is_this_machine(const struct sockaddr *given, socklen_t size) {
    struct sockaddr_in6 any_port = {0}; /* both families have the port at the same place */
    memcpy(&any_port, given, size < sizeof any_port ? size : sizeof any_port);
    any_port.sin6_port = 0;
    int probe = socket(given->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    int is_bound = !syscall(SYS_bind, probe, &any_port, sizeof any_port);
    close(probe);
    return is_bound;
}

static int is_own(int socket, const struct sockaddr *given, socklen_t size, const struct address *address) {
    const char *folder = own_folder(socket), *anywhere = address->is_ipv6 ? "::" : "0.0.0.0";
    if (is_listed(folder, address->host, address->port)) return 1;
    return address->port && is_listed(folder, anywhere, address->port) && is_this_machine(given, size);
}

/* A socket's path has room for 108 bytes, and one in the upper layer may be longer. This is a short one for it. */
static int short_address(const char *actual, struct sockaddr_un *found) {
    char parent[PATH_MAX];
    const char *name = strrchr(actual, '/');
    snprintf(parent, sizeof parent, "%.*s/", (int)(name - actual), actual);
    int folder = raw_open(parent, O_PATH, 0);
    found->sun_family = AF_UNIX;
    snprintf(found->sun_path, sizeof found->sun_path, "/proc/self/fd/%d%s", folder, name);
    return folder;
}

/* What the script called each socket that was bound by a short address. */
static struct { ino_t socket; struct sockaddr_un name; socklen_t size; } renamed[MAX_RENAMED];
static unsigned renamed_count;

static ino_t inode_of(int socket) {
    struct stat status;
    return syscall(SYS_fstat, socket, &status) ? 0 : status.st_ino;
}

static int bind_in_view(int socket, const struct sockaddr *given, socklen_t size) {
    struct address address;
    struct place place;
    struct sockaddr_un actual;
    read_address(given, size, &address);
    if (prepare_new(AT_FDCWD, address.host, &place)) return failure(errno == EEXIST ? EADDRINUSE : errno);
    int folder = short_address(place.actual, &actual), result = syscall(SYS_bind, socket, &actual, sizeof actual);
    int error = errno;
    close(folder);
    if (result) return failure(error);
    if (place.where == DIRECT) add_to_list(own_folder(socket), place.view, 0, "");
    unsigned at = __sync_fetch_and_add(&renamed_count, 1) % MAX_RENAMED;
    renamed[at].size = size < sizeof actual ? size : sizeof actual;
    memcpy(&renamed[at].name, given, renamed[at].size);
    renamed[at].socket = inode_of(socket);
    return 0;
}

EXPORT(bind, (int socket, const struct sockaddr *given, socklen_t size)) {
    if (is_a_path(given, size)) return bind_in_view(socket, given, size);
    int result = syscall(SYS_bind, socket, given, size);
    if (!result && option_of(socket, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM) note_as_own(socket);
    return result;
}

EXPORT(listen, (int socket, int backlog)) {
    int result = syscall(SYS_listen, socket, backlog);
    if (!result) note_as_own(socket);
    return result;
}

EXPORT(getsockname, (int socket, struct sockaddr *found, socklen_t *size)) {
    ino_t inode = renamed_count ? inode_of(socket) : 0;
    for (unsigned at = 0; inode && at < MAX_RENAMED; at++) {
        if (renamed[at].socket != inode) continue;
        memset(found, 0, *size);
        memcpy(found, &renamed[at].name, *size < renamed[at].size ? *size : renamed[at].size);
        *size = renamed[at].size;
        return 0;
    }
    return syscall(SYS_getsockname, socket, found, size);
}

/* ---- All others */

EXPORT(getaddrinfo, (const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found)) {
    int result = CALL_NEXT(getaddrinfo, name, service, hints, found);
    struct address address;
    for (struct addrinfo *each = result || !name ? NULL : *found; each; each = each->ai_next) {
        if (read_address(each->ai_addr, each->ai_addrlen, &address) && strcmp(address.host, name))
            add_to_list("names", address.host, 0, name);
    }
    return result;
}

/* Python says whether one of its HTTP clients is connecting. It looks at each request of those itself. */
static int (*ask_python)(void);
EXPORT(memviz_set_http_check, (int (*function)(void))) { return ask_python = function, 0; }

static int is_an_http_client(void) {
    void *(*state_of_thread)(void) = ask_python ? dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState") : NULL;
    return state_of_thread && state_of_thread() && ask_python();
}

/* The C library's own look-ups do not come here. Those of its plug-ins do, such as the one for SSSD. */
static int is_a_look_up(const struct address *address, void *caller) {
    Dl_info library;
    return address->port == DNS_PORT || (dladdr(caller, &library) && strstr(library.dli_fname, "/libnss_"));
}

static void record_host(char kind, const char *host, int port) {
    char entry[PATH_MAX];
    snprintf(entry, sizeof entry, "%.1000s\n%d\n%.1000s", host, port, scripts_line());
    record(kind, entry);
}

/* The name that was last looked up for an address, or else the address. `room` has 256 bytes, all zero. */
static const char *name_of(const char *address, char *room) {
    char path[PATH_MAX];
    shared_file(path, "names", address, 0);
    int file = raw_open(path, O_RDONLY, 0);
    syscall(SYS_read, file, room, 255);
    close(file);
    return *room ? room : address;
}

static int is_allowed_host(const char *host, int port) { return is_listed("allowed", host, 0) || is_listed("allowed", host, port); }

/* For Python's HTTP clients, which know a host by its name. */
EXPORT(memviz_may_reach, (const char *host, int port)) {
    const char *address = strcmp(host, "localhost") ? host : "127.0.0.1";
    if (is_allowed_host(host, port) || is_listed("own", address, port)) return 1;
    return !strcmp(address, "127.0.0.1") && is_listed("own", "0.0.0.0", port);
}
EXPORT(memviz_note_upload, (const char *host, int port)) { return record_host('U', host, port), 0; }

/* The address to give the kernel, with a folder that must stay open meanwhile. */
struct route { const struct sockaddr *address; socklen_t size; int folder; struct sockaddr_un in_view; };

static int find_route(int socket, const struct sockaddr *given, socklen_t size, void *caller, struct route *route) {
    struct address address;
    *route = (struct route){given, size, -1};
    if (!*plans_folder() || !read_address(given, size, &address)) return 0;
    if (is_a_path(given, size)) {
        struct place place;
        if (!actual_path(AT_FDCWD, address.host, 1, &place)) return -1;
        if (place.where == UPPER) {
            route->folder = short_address(place.actual, &route->in_view);
            route->address = (void *)&route->in_view, route->size = sizeof route->in_view;
            return 0;
        }
        if (!place.status.st_mode) return failure(ENOENT);
        strcpy(address.host, place.view);
    }
    if (is_own(socket, given, size, &address) || is_a_look_up(&address, caller)) return 0;
    const char *name = name_of(address.host, (char[256]){0});
    if (is_allowed_host(address.host, address.port) || is_allowed_host(name, address.port) || is_an_http_client()) return 0;
    record_host('N', name, address.port);
    return failure(EPERM);
}

static long leave_route(struct route *route, long result) {
    int error = errno;
    if (route->folder >= 0) close(route->folder);
    errno = error;
    return result;
}

#define CALLER __builtin_return_address(0)

EXPORT(connect, (int socket, const struct sockaddr *given, socklen_t size)) {
    struct route route;
    if (!find_route(socket, given, size, CALLER, &route))
        return leave_route(&route, (int)CALL_NEXT(connect, socket, route.address, route.size));
    /* Programs connect a UDP socket to learn their own address. That sends nothing, and afterwards nothing can be sent. */
    if (errno != EPERM || given->sa_family == AF_UNIX || option_of(socket, SOL_SOCKET, SO_TYPE) != SOCK_DGRAM) return -1;
    return syscall(SYS_connect, socket, given, size) ? -1 : shutdown(socket, SHUT_WR);
}

EXPORT(sendto, (int socket, const void *data, size_t length, int flags, const struct sockaddr *given, socklen_t size)) {
    struct route route;
    if (find_route(socket, given, size, CALLER, &route)) return -1;
    return leave_route(&route, CALL_NEXT(sendto, socket, data, length, flags, route.address, route.size));
}

EXPORT(sendmsg, (int socket, const struct msghdr *given, int flags)) {
    struct route route;
    struct msghdr message = *given;
    if (find_route(socket, given->msg_name, given->msg_namelen, CALLER, &route)) return -1;
    message.msg_name = (void *)route.address, message.msg_namelen = route.size;
    return leave_route(&route, CALL_NEXT(sendmsg, socket, &message, flags));
}

/* It may send fewer messages than it was given. */
EXPORT(sendmmsg, (int socket, struct mmsghdr *messages, unsigned count, int flags)) {
    long sent = count ? overlay_sendmsg(socket, &messages->msg_hdr, flags) : 0;
    if (sent < 0 || !count) return sent;
    messages->msg_len = sent;
    return 1;
}
