/* An ncclDebugLogger_t that formats each line and hands it to Rust. */
#include <stdarg.h>
#include <stdio.h>

typedef void (*sink_t)(int level, unsigned long flags, const char *text);
typedef void (*logger_t)(int level, unsigned long flags, const char *file, int line,
                         const char *format, ...);

/* A pointer, because a plugin linked with this crate would export any symbol that Rust defined. */
static sink_t sink;

static void logger(int level, unsigned long flags, const char *file, int line,
                   const char *format, ...) {
    char text[4096] = ""; /* NCCL cuts lines shorter than this. */
    va_list arguments;
    (void)file;
    (void)line;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    sink(level, flags, text);
}

logger_t multirail_logger_into(sink_t destination) {
    sink = destination;
    return logger;
}
