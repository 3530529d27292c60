#define _GNU_SOURCE
#include "support.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Calls the CUDA driver. The types must be those of cuda.h. */
#define CUDA(name, types, arguments)                           \
    do {                                                       \
        int(*function) types;                                  \
        *(void **)&function = dlsym(driver, #name);            \
        if (!function || function arguments != 0)              \
            fail(#name " failed");                             \
    } while (0)

/* NULL while the tensor is in host memory. */
static void *driver;
static char **arguments;

void fail(const char *message)
{
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

void *tensor_new(size_t len, int is_on_gpu)
{
    void *context, *tensor = NULL;
    int device = 0;

    if (!is_on_gpu)
        return calloc(len, 1);
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW)))
        fail(dlerror());
    CUDA(cuInit, (unsigned), (0));
    CUDA(cuDeviceGet, (int *, int), (&device, 0));
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), (&context, device));
    CUDA(cuCtxSetCurrent, (void *), (context));
    CUDA(cuMemAlloc_v2, (void **, size_t), (&tensor, len));
    return tensor;
}

void tensor_write(void *to, const void *from, size_t len)
{
    if (!driver) {
        memcpy(to, from, len);
        return;
    }
    CUDA(cuMemcpyHtoD_v2, (void *, const void *, size_t), (to, from, len));
    /* That copy may return once it is staged, and a NIC does not wait for it. */
    CUDA(cuStreamSynchronize, (void *), (NULL));
}

void tensor_read(void *to, const void *from, size_t len)
{
    if (driver)
        CUDA(cuMemcpyDtoH_v2, (void *, const void *, size_t), (to, from, len));
    else
        memcpy(to, from, len);
}

const char *worker_role(char **argv, unsigned *seed)
{
    static char name[64];
    const char *role = getenv("WORKER");

    arguments = argv;
    return role && sscanf(role, "%63s %u", name, seed) == 2 ? name : NULL;
}

int worker_start(const char *name, unsigned seed, const void *input, size_t len)
{
    size_t count = 0;
    while (environ[count])
        count++;
    char role[100], *environment[count + 2];
    snprintf(role, sizeof role, "WORKER=%s %u", name, seed);
    environment[0] = role;
    memcpy(environment + 1, environ, (count + 1) * sizeof *environ);

    int ends[2], process = -1;
    if (pipe2(ends, O_CLOEXEC) != 0 || write(ends[1], input, len) != (ssize_t)len || (process = fork()) < 0)
        fail("cannot start a worker");
    if (process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[0], STDIN_FILENO);
        execve("/proc/self/exe", arguments, environment);
        _exit(1);
    }
    close(ends[0]);
    close(ends[1]);
    return process;
}

void worker_freeze(int process)
{
    kill(process, SIGSTOP);
    waitpid(process, NULL, WUNTRACED);
}

void worker_kill(int process)
{
    kill(process, SIGKILL);
    waitpid(process, NULL, 0);
}
