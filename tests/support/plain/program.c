// Linked to the plain library. Makes a call for each line, and ends with status 3.

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

int plainInit(void), plainWork(int), plainMemAlloc(void *, long);

static void at_exit(void) { puts("handler"); }

int main(void) {
    atexit(at_exit);
    plainInit();
    plainMemAlloc(NULL, 1 << 20);
    do {
        int result = plainWork(0);
        printf("%d %d\n", result, wait(NULL));
        fflush(stdout);
    } while (getchar() > 0);
    return 3;
}
