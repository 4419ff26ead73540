import subprocess

import pytest

from lightning_memviz.plan.workspace import workspace

STATIC = r"""
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>
#define IS(name) !strcmp(arguments[1], name)
int main(int count, char **arguments) {
    struct sockaddr_in server = {AF_INET, htons(count > 2 ? atoi(arguments[2]) : 0), {htonl(INADDR_LOOPBACK)}};
    if (IS("write")) return write(open("file", O_WRONLY), "new", 3) < 0;
    if (IS("truncate")) return open("file", O_WRONLY | O_TRUNC) < 0;
    if (IS("rename")) return rename("file", "moved");
    if (IS("mkdir")) return mkdir("made", 0755);
    if (IS("remove")) return unlink("file") && unlink("moved");
    if (IS("chmod")) return chmod("file", 0600);
    if (IS("touch")) return utime("file", NULL);
    if (IS("connect")) return connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&server, sizeof server);
    return 0;
}
"""


@pytest.fixture(scope="session")
def static_program(tmp_path_factory):
    """It loads no library. Its argument says what it does to `file`, and its status is 0 if that worked."""
    program = tmp_path_factory.mktemp("static") / "static"
    subprocess.run(["gcc", "-static", "-xc", "-", "-o", program], input=STATIC, text=True, check=True)
    return program


@pytest.fixture
def view():
    with workspace([]) as shared:
        yield shared
