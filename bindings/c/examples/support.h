/* What an inference engine has already, for kv_cache.c: a tensor, and a way to start workers. */
#include <stddef.h>

void fail(const char *message);

/* The process's one tensor, in host memory or on the first GPU. */
void *tensor_new(size_t len, int is_on_gpu);
void tensor_write(void *to, const void *from, size_t len);
void tensor_read(void *to, const void *from, size_t len);

/* This process's name and seed if it is a worker, or else NULL. Workers will get the same `argv`. */
const char *worker_role(char **argv, unsigned *seed);
/* Runs this program again, with `input` as its standard input, until this process ends. Gives its id. */
int worker_start(const char *name, unsigned seed, const void *input, size_t len);
/* Returns once it has stopped. */
void worker_freeze(int process);
void worker_kill(int process);
