/* What the C test programs share: an assertion, and payloads that show a misplaced byte. */
#ifndef CHECK_H
#define CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline _Noreturn void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    _Exit(1);
}

static inline void *zeroed(size_t size)
{
    void *memory = calloc(size ? size : 1, 1);
    CHECK(memory);
    return memory;
}

static inline unsigned char pattern_at(size_t offset, size_t seed)
{
    return (unsigned char)(((uint32_t)(offset + seed * 7919) * 2654435761u) >> 24);
}

static inline void fill(void *buffer, size_t size, size_t seed)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)buffer)[i] = pattern_at(i, seed);
}

static inline void *patterned(size_t size, size_t seed)
{
    void *buffer = zeroed(size);
    fill(buffer, size, seed);
    return buffer;
}

static inline int matches(const void *buffer, size_t size, size_t seed)
{
    for (size_t i = 0; i < size; i++)
        if (((const unsigned char *)buffer)[i] != pattern_at(i, seed))
            return 0;
    return 1;
}

#endif
