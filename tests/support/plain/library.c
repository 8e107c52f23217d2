// A library for the gate to stand before. It can be switched off, and then no call may run in it.
// It lends bytes of a pool, which is a folder with one file for each process.

#include <glob.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static atomic_int is_off;
static long held;
int plainData = 7;

static int running(int result) {
    if (is_off) abort();
    return result;
}

void switch_off(const int *off, int *now) { *now = is_off = *off; }

int plainInit(void) { return running(0); }

int plainWork(int microseconds) {
    running(0);
    usleep(microseconds);
    return running(0);
}

int plainRead(const float *value) { return running(*value); }

struct wide { long values[8]; };

long plainMix(long a, float x, long b, long c, long d, long e, long f, long g, double y,
              struct wide wide, long h) {
    long all[] = {a, 4 * x, b, c, d, e, f, g, 4 * y, wide.values[0], wide.values[7], h}, sum = 0;
    for (int at = 0; at < 12; at++) sum = 13 * sum + all[at];
    return running(0) + sum;
}

static int hidden(int microseconds) { return plainWork(microseconds); }

int plainGetProcAddress(const char *name, void **function) {
    *function = strcmp(name, "plainHidden") ? NULL : hidden;
    return running(0);
}

int plainMemAlloc(void *unused, long size) {
    char path[4096];
    glob_t found;
    struct stat file;
    long used = 0;
    snprintf(path, sizeof path, "%s/*.held", getenv("POOL"));
    glob(path, 0, NULL, &found);
    for (size_t at = 0; at < found.gl_pathc; at++)
        if (!stat(found.gl_pathv[at], &file)) used += file.st_size;
    if (used + size > 4L << 30) return running(2);
    snprintf(path, sizeof path, "%s/%d.held", getenv("POOL"), getpid());
    fclose(fopen(path, "a"));
    return running(truncate(path, held += size));
}

// Needs room without naming a size.
int plainLoad(void) { return plainMemAlloc(NULL, 1L << 30); }

// As a library's own clean-up may, this waits for as long as the library is off.
__attribute__((destructor)) static void clean_up(void) {
    while (is_off) usleep(1000);
}
