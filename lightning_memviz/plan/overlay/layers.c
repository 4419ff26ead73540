/* Which paths are written directly, and which folder holds the changes to the others. */
#include "overlay.h"

#define MAX_LAYERS 64

/* MEMVIZ_OVERLAY has a line with the journal's path, and then two for each layer: a real folder and its upper folder.
 * An upper folder of "" means that it is written directly. The first that matches counts, and the last is the root. */
static struct { const char *real, *upper; } layers[MAX_LAYERS];
static int layer_count;
static char settings[16 * PATH_MAX];

/* The constructor of another library may come first, and use a file. */
__attribute__((constructor)) static void read_settings(void) {
    const char *given = settings[0] ? NULL : getenv("MEMVIZ_OVERLAY");
    if (!given) return;
    char *rest = strncpy(settings, given, sizeof settings - 1);
    for (strsep(&rest, "\n"); rest && layer_count < MAX_LAYERS; layer_count++) {
        layers[layer_count].real = strsep(&rest, "\n");
        layers[layer_count].upper = rest ? strsep(&rest, "\n") : "";
    }
}

/* The rest of the path, if it is that folder or in it. The root is "". */
static const char *below(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (!path[length] || path[length] == '/') ? path + length : NULL;
}

static int layer_of(const char *view) {
    read_settings();
    for (int at = 0; at < layer_count; at++)
        if (below(view, layers[at].real)) return *layers[at].upper ? at : -1;
    return -1;
}

/* It is empty in a process that has this library and is in no plan. */
const char *plans_folder(void) {
    read_settings();
    return layer_count ? layers[0].real : "";
}

int is_direct(const char *view) { return layer_of(view) < 0; }

/* Whether it is written directly, and is not in the plan's own folder, which comes first. */
int is_allowed(const char *view) { return is_direct(view) && !below(view, layers[0].real); }

int starts_a_layer(const char *view) {
    int at = layer_of(view);
    return at >= 0 && !strcmp(view, layers[at].real);
}

int upper_path(const char *view, char *upper) {
    int at = layer_of(view);
    if (at < 0) return failure(EXDEV);
    int length = snprintf(upper, PATH_MAX, "%s%s", layers[at].upper, below(view, layers[at].real));
    return length < PATH_MAX ? 0 : failure(ENAMETOOLONG);
}

/* Turns a path that the kernel gave into the script's, in place. */
const char *strip_upper(char *path) {
    read_settings();
    for (int at = 0; at < layer_count; at++) {
        const char *rest = *layers[at].upper ? below(path, layers[at].upper) : NULL;
        if (!rest) continue;
        size_t length = strlen(layers[at].real); /* an upper folder's path is the longer one */
        memmove(path + length, rest, strlen(rest) + 1);
        memcpy(path, layers[at].real, length);
        return *path ? path : strcpy(path, "/");
    }
    return path;
}

/* Whether it is the plan's folder, or the parent of an upper folder. The script is not shown those. */
int holds_a_layer(const char *path) {
    if (!strcmp(path, plans_folder())) return 1;
    for (int at = 0; at < layer_count; at++) {
        const char *rest = below(layers[at].upper, path);
        if (rest && *rest && !strchr(rest + 1, '/')) return 1;
    }
    return 0;
}

/* Tells the plan what has happened. `journal.py` has the kinds. */
void record(char kind, const char *view) {
    char entry[PATH_MAX + 1];
    int journal = raw_open(settings, O_WRONLY | O_APPEND | O_CREAT, 0600);
    syscall(SYS_write, journal, entry, snprintf(entry, sizeof entry, "%c%s", kind, view) + 1);
    close(journal);
}
