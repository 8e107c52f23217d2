// Another LD_AUDIT library, which says when it sees a function being bound.

#include <link.h>
#include <string.h>
#include <unistd.h>

unsigned la_version(unsigned version) { return version; }

unsigned la_objopen(void *object, long space, uintptr_t *cookie) { return 3; }

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                       unsigned *flags, const char *name) {
    if (!strcmp(name, "plainInit")) write(2, "audited\n", 8);
    return symbol->st_value;
}
