/* An embedder in C, which links the no_std static library and nothing else of Rust's. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

size_t multirail_exercise(void);

_Noreturn void embedder_fail(const char *text, size_t len) {
    fprintf(stderr, "%.*s\n", (int)len, text);
    exit(EXIT_FAILURE);
}

uint64_t embedder_random(void) {
    uint64_t bits;
    if (getentropy(&bits, sizeof bits) != 0) {
        perror("getentropy");
        exit(EXIT_FAILURE);
    }
    return bits;
}

int main(void) {
    size_t moved = multirail_exercise();
    printf("%zu bytes arrived intact without std\n", moved);
    return moved > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
