// The gate: an LD_AUDIT library that stands before every function of NVIDIA's driver.
//
// It counts calls, and holds them while it is shut. All decisions are the supervisor's, a process
// that the gate starts when the program starts CUDA. link.py is the other end of `struct order`.
// Until the driver is loaded, the gate only looks at the names of libraries.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef __x86_64__
#error "the gate is for x86-64"
#endif

#ifndef DRIVER  // The tests put the gate before a library of their own.
#define DRIVER "libcuda.so"
#define PREFIX "cu"
#endif
// NVML's calls also block while a context is suspended.
#define MONITOR "libnvidia-ml.so"

#define PUBLIC __attribute__((visibility("default")))
#define STUBS 4096  // The driver has about a thousand functions.
#define STUB_BYTES 16
#define QUOTED(x) #x
#define TEXT(x) QUOTED(x)

enum { OUT_OF_MEMORY = 2, DEVICE_UNAVAILABLE = 46 };  // The driver's results.
enum {
    ANSWER_SECONDS = 180,  // A supervisor answers far sooner, unless it is stuck.
    EXIT_SECONDS = 5,      // For the exit handlers of a process that could not wake.
    ALLOCATION_TRIES = 3,
    SUPERVISOR_TRIES = 5,
    UNKNOWN_BYTES = 1 << 30,  // Asked for where a call names no size. A context fits in it.
};

// ---- The driver's functions ----

enum role { FREQUENT, PLAIN, UNGATED, MONITORS, LOOKS_UP, STARTS, ALLOCATES };

// By the start of a function's name. The first match counts.
static const struct { const char *start; enum role role; } ROLES[] = {
    {PREFIX "GetError", UNGATED},  // These explain a refusal, and need no context.
    {"nvmlErrorString", UNGATED},
    {PREFIX "dbg", UNGATED},
    {PREFIX "GetProcAddress", LOOKS_UP},
    {PREFIX "Init", STARTS},
    {PREFIX "DevicePrimaryCtxRetain", STARTS},
    {PREFIX "CtxCreate", STARTS},
    {PREFIX "MemAllocHost", PLAIN},
    {PREFIX "MemAllocPitch", PLAIN},
    {PREFIX "MemAlloc", ALLOCATES},
    {PREFIX "MemCreate", ALLOCATES},
    {PREFIX "Ctx", FREQUENT},  // Every launch makes several of these, which COUNT leaves out.
    {PREFIX "Device", FREQUENT},
    {PREFIX "Kernel", FREQUENT},
    {PREFIX "Launch", FREQUENT},
    {PREFIX, PLAIN},
    {"nvml", MONITORS},
    {"", UNGATED},
};

// Every argument that a function of the driver can have, in registers and on the stack.
typedef uint64_t word;
struct stack { word words[16]; };
typedef word function(word, word, word, word, word, word, double, double, double, double, double,
                      double, double, double, struct stack);

static struct entry {
    function *_Atomic target;
    _Atomic word calls;
    enum role role;
    char name[64];
} entries[STUBS];
static atomic_uint entries_made;

// Stub number N jumps to `pass`, with N as the eighth floating-point argument.
extern const char stubs[] __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n.balign " TEXT(STUB_BYTES) "\nstubs:\n.set number, 0\n"
        ".rept " TEXT(STUBS) "\n"
        "mov $number, %eax\nmovd %eax, %xmm7\njmp pass\n"
        ".balign " TEXT(STUB_BYTES) "\n.set number, number + 1\n"
        ".endr\n.popsection");

// ---- The gate's state. Whatever is atomic is sequentially consistent ----

// The calls that have begun and ended. Atomic additions would be most of the gate's cost, so each
// of the first threads has a tally of its own. The others share tally 0.
enum { ENTERED, LEFT, THREADS = 256 };
static struct tally { _Atomic word counts[2]; } __attribute__((aligned(64))) tallies[THREADS];
static _Thread_local struct tally *own __attribute__((tls_model("initial-exec")));

static inline void count(int which) {
    static _Atomic word threads;
    if (!own) {
        word at = ++threads;
        bool has_fence = !syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0);
        own = &tallies[has_fence && at < THREADS ? at : 0];
    }
    if (own == tallies) own->counts[which]++;
    else __asm__ volatile("incq %0" : "+m"(own->counts[which]) : : "memory");
}

static word total(int which) {
    word sum = 0;
    for (int at = 0; at < THREADS; at++) sum += tallies[at].counts[which];
    return sum;
}

static _Atomic word waiting, allocated, wanted_bytes;
static atomic_uint answers;  // A futex, which grows with each answer to those who wait.
static atomic_bool is_shut, is_granted, is_started, is_exiting, is_deserted, has_bypass;
static const char *driver_path;
static void *driver, *program;
static int control = -1, supervisor_requests = -1, notes = -1;

// Where the process sends requests to its supervisor. requests.py reads this.
PUBLIC int weighthost_requests = -1;

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

// What to give the program in place of a function of the driver's.
static word stub_for(word address, const char *name) {
    size_t row = 0;
    while (!starts_with(name, ROLES[row].start)) row++;
    if (ROLES[row].role == UNGATED || address - (word)stubs < STUBS * STUB_BYTES) return address;
    for (unsigned at = 0; at < entries_made && at < STUBS; at++)
        if ((word)entries[at].target == address && starts_with(name, entries[at].name))
            return (word)stubs + at * STUB_BYTES;
    unsigned at = entries_made++;
    if (at >= STUBS) {
        has_bypass = true;
        return address;
    }
    entries[at].role = ROLES[row].role;
    memcpy(entries[at].name, name, strnlen(name, sizeof entries[at].name - 1));
    entries[at].target = (function *)address;
    return (word)stubs + at * STUB_BYTES;
}

static void answer(bool grant) {
    if (grant) is_shut = false;
    is_granted = grant;
    wanted_bytes = 0;
    answers++;
    syscall(SYS_futex, &answers, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// Ring for the supervisor, and wait for its first answer after `seen`. False is a refusal.
static bool ask(unsigned seen) {
    syscall(SYS_sendto, weighthost_requests, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    end.tv_sec += ANSWER_SECONDS;
    while (answers == seen && !is_deserted)
        if (syscall(SYS_futex, &answers, FUTEX_WAIT_BITSET_PRIVATE, seen, &end, NULL,
                    FUTEX_BITSET_MATCH_ANY) && errno == ETIMEDOUT)
            return false;
    return is_granted && !is_deserted;
}

// A caller counts itself and then looks at the gate. `shut` does the two in the other order.
// So either the caller sees the gate shut, or `shut` sees the caller.
static inline bool enter(void) {
    count(ENTERED);
    while (is_shut) {
        waiting++;
        count(LEFT);
        unsigned seen = answers;
        bool may_go_on = !is_shut || ask(seen);
        if (may_go_on) count(ENTERED);
        waiting--;
        if (!may_go_on) return false;
    }
    return true;
}

static bool ask_for_room(word bytes) {
    unsigned seen = answers;
    waiting++;
    wanted_bytes = bytes;
    bool has_room = ask(seen);
    waiting--;
    return has_room;
}

static void start(void);

__attribute__((used)) static word pass(word a, word b, word c, word d, word e, word f, double x0,
                                       double x1, double x2, double x3, double x4, double x5,
                                       double x6, double stub, struct stack stack) {
    word number, result;
    memcpy(&number, &stub, sizeof number);
    struct entry *entry = &entries[number];
    for (int tries = 1;; tries++) {
        if (!enter()) return DEVICE_UNAVAILABLE;
        // Not sooner: a graph's capture goes on while the call that ends it waits.
        if (entry->role != FREQUENT && tries == 1) entry->calls++;
        result = entry->target(a, b, c, d, e, f, x0, x1, x2, x3, x4, x5, x6, 0, stack);
        count(LEFT);
        // Any call may need memory: a launch loads its kernel, for one. NVML's results differ.
        bool lacks_room = entry->role != MONITORS && (int)result == OUT_OF_MEMORY;
        if (!lacks_room || !is_started || tries == ALLOCATION_TRIES) break;
        if (!ask_for_room(entry->role == ALLOCATES ? b : UNKNOWN_BYTES)) break;
    }
    if (entry->role <= PLAIN || (int)result != 0) return result;
    if (entry->role == ALLOCATES) allocated += b;
    if (entry->role == LOOKS_UP && *(word *)b) *(word *)b = stub_for(*(word *)b, (const char *)a);
    if (entry->role >= STARTS && !atomic_exchange(&is_started, true)) start();
    return result;
}

// ---- The process's end ----

// This library has a libc of its own. Threads, forks and the exit belong to the program's.
static __typeof__(pthread_create) *create_thread;
static __typeof__(on_exit) *call_on_exit;
static __typeof__(fcloseall) *close_streams;
static char ***environment;

static bool start_thread(void *(*run)(void *), void *argument) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals are for the program's own threads.
    int error = create_thread(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !error;
}

static void *end_soon(void *status) {
    sleep(EXIT_SECONDS);
    close_streams();
    _exit((intptr_t)status);
}

// The driver's own clean-up passes no gate, and blocks for ever on a suspended context.
static void before_exit(int status, void *unused) {
    (void)unused;
    if (atomic_exchange(&is_exiting, true) || enter()) return;  // This call never leaves.
    is_deserted = true;
    start_thread(end_soon, (void *)(intptr_t)status);
}

// A child cannot use its parent's CUDA, and the driver tells it so.
static void after_fork(void) {
    close(control);
    close(supervisor_requests);
    close(weighthost_requests);
    close(notes);
    control = supervisor_requests = weighthost_requests = notes = -1;
    is_shut = false;
    is_deserted = true;
}

// ---- The supervisor's orders ----

enum kind { LOOK, SHUT, ANSWER, COUNT, FIND, CALL, TAKE };
struct order { word kind, words[10]; char data[512]; };

// With `seen`, only if no call has come since. Running calls get `milliseconds` to end.
static bool shut(word seen, word milliseconds) {
    if (waiting || is_exiting) return false;
    is_shut = true;
    // This is the fence between counting and looking, which the callers' own counts lack.
    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0);
    for (;; milliseconds--) {
        word ended = total(LEFT), begun = total(ENTERED);
        if (seen && begun != seen) break;
        // The newest handler runs first, and the driver may have added some since the last time.
        if (begun == ended && call_on_exit(before_exit, NULL) == 0) return true;
        if (!milliseconds) break;
        usleep(1000);
    }
    answer(true);
    return false;
}

static word obey(struct order *order, int received) {
    word *w = order->words, result = 0;
    switch (order->kind) {
    case LOOK:
        w[1] = total(LEFT), w[2] = total(ENTERED), w[3] = waiting, w[4] = wanted_bytes;
        w[5] = allocated, w[6] = is_shut, w[7] = is_exiting, w[8] = has_bypass;
        return (word)order->data;
    case SHUT:
        return shut(w[0], w[1]);
    case ANSWER:
        answer(w[0]);
        return 0;
    case COUNT:
        for (unsigned at = 0; at < entries_made && at < STUBS; at++)
            if (starts_with(entries[at].name, order->data)) result += entries[at].calls;
        return result;
    case FIND:
        result = (word)dlsym(driver, order->data);
        word offset = result - (word)stubs;
        return offset < STUBS * STUB_BYTES ? (word)entries[offset / STUB_BYTES].target : result;
    case CALL:
        return ((word (*)(word, word, word, word, word, word))w[0])(w[1], w[2], w[3], w[4], w[5], w[6]);
    default:
        return received;
    }
}

// Returns how many orders came before the supervisor ended.
static word serve(void) {
    static struct order order;
    union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; } extra;
    for (word orders = 0;; orders++) {
        struct iovec part = {&order, sizeof order};
        struct msghdr message = {
            .msg_iov = &part, .msg_iovlen = 1, .msg_control = &extra, .msg_controllen = sizeof extra};
        if (TEMP_FAILURE_RETRY(recvmsg(control, &message, MSG_CMSG_CLOEXEC)) != sizeof order)
            return orders;
        int received = -1;
        if (message.msg_controllen >= CMSG_LEN(sizeof received))
            memcpy(&received, CMSG_DATA(&extra.header), sizeof received);
        order.words[0] = obey(&order, received);
        send(control, &order, sizeof order, MSG_NOSIGNAL);
    }
}

// Runs in a short-lived process, so that the supervisor is not a child for the program to wait for.
static int spawn(void *its_control) {
    int fds[] = {*(int *)its_control, supervisor_requests, notes};
    for (int at = 0; at < 3; at++) fcntl(fds[at], F_SETFD, 0);
    setsid();  // Ctrl-C and Ctrl-Z are for the program.
    size_t length = 0, kept = 0;
    char **variables = *environment, *python = NULL, *code = NULL;
    while (variables && variables[length]) length++;
    char *passed[length + 1];
    for (size_t at = 0; at < length; at++) {
        char *each = variables[at];
        if (starts_with(each, "WEIGHTHOST_GATE_PYTHON=")) python = strchr(each, '=') + 1;
        else if (starts_with(each, "WEIGHTHOST_GATE_CODE=")) code = strchr(each, '=') + 1;
        else passed[kept++] = each;
    }
    passed[kept] = NULL;
    char numbers[64];
    snprintf(numbers, sizeof numbers, "%d %d %d", fds[0], fds[1], fds[2]);
    char *arguments[] = {python, "-I", "-S", "-c", code, numbers, NULL};
    pid_t pid;
    return python && code ? posix_spawn(&pid, python, NULL, NULL, arguments, passed) : 1;
}

// The gate's thread. If the supervisor dies, the next one goes on from its `notes`.
static void *keep_supervised(void *unused) {
    static char stack[1 << 20] __attribute__((aligned(16)));
    for (int failures = 0; failures < SUPERVISOR_TRIES; failures++) {
        int pair[2];
        if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair)) {
            sleep(1);
            continue;
        }
        control = pair[0];
        // With no exit signal, the program's `wait` and its handler of SIGCHLD see nothing.
        pid_t between = clone(spawn, stack + sizeof stack, CLONE_VM | CLONE_VFORK, &pair[1]);
        if (between > 0) waitpid(between, NULL, __WALL);
        close(pair[1]);
        if (serve()) failures = 0;
        control = -1;
        close(pair[0]);
    }
    dprintf(STDERR_FILENO, "weighthost: this process cannot sleep or wake: its supervisor does not "
                           "start; keep the variables WEIGHTHOST_GATE_* in its environment\n");
    is_deserted = true;
    shutdown(supervisor_requests, SHUT_RDWR);
    answer(false);
    return unused;
}

static void start(void) {
    program = dlmopen(LM_ID_BASE, NULL, RTLD_LAZY);
    driver = dlmopen(LM_ID_BASE, driver_path, RTLD_LAZY | RTLD_NOLOAD);
    create_thread = dlsym(program, "pthread_create");
    call_on_exit = dlsym(program, "on_exit");
    close_streams = dlsym(program, "fcloseall");
    environment = dlsym(program, "environ");
    int (*on_fork)(void (*)(void), void (*)(void), void (*)(void), void *) =
        dlsym(program, "__register_atfork");
    int pair[2];
    notes = syscall(SYS_memfd_create, "weighthost-gate", 1 /* MFD_CLOEXEC */);
    if (!driver || notes < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair)) {
        is_deserted = true;
        return;
    }
    supervisor_requests = pair[1];
    on_fork(NULL, NULL, after_fork, NULL);
    if (start_thread(keep_supervised, NULL)) weighthost_requests = pair[0];
    else is_deserted = true;
}

// ---- The dynamic linker's audit interface: see rtld-audit(7) ----

enum { BEHIND_THE_GATE = 1 };

// Whether an object has the linker put a driver function's address into its data, as -fno-plt
// does. The linker tells no auditor of that.
static bool bypasses(const struct link_map *object) {
    word tags[DT_NUM] = {0};
    for (const Elf64_Dyn *each = object->l_ld; each && each->d_tag != DT_NULL; each++)
        if (each->d_tag < DT_NUM) tags[each->d_tag] = each->d_un.d_val;
    if (!tags[DT_NEEDED] || !tags[DT_RELA]) return false;
    // The linker has made these addresses absolute, unless the section is read-only.
    word base = tags[DT_STRTAB] < object->l_addr ? object->l_addr : 0;
    const char *names = (const char *)(base + tags[DT_STRTAB]);
    bool needs_driver = false;
    for (const Elf64_Dyn *each = object->l_ld; each->d_tag != DT_NULL; each++)
        if (each->d_tag == DT_NEEDED && starts_with(names + each->d_un.d_val, DRIVER))
            needs_driver = true;
    const Elf64_Sym *symbols = (const Elf64_Sym *)(base + tags[DT_SYMTAB]);
    const Elf64_Rela *relocations = (const Elf64_Rela *)(base + tags[DT_RELA]);
    for (size_t at = 0; needs_driver && at < tags[DT_RELASZ] / sizeof *relocations; at++) {
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocations[at].r_info)];
        const char *name = names + symbol->st_name;
        if (symbol->st_shndx == SHN_UNDEF && starts_with(name, PREFIX) &&
            name[strlen(PREFIX)] >= 'A' && name[strlen(PREFIX)] <= 'Z')
            return true;
    }
    return false;
}

// Before version 2, in glibc 2.35, the linker hides the functions that it binds at the start.
PUBLIC unsigned la_version(unsigned version) {
    return version >= 2 && getenv("WEIGHTHOST_GATE_CODE") ? 2 : 0;
}

PUBLIC unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie) {
    const char *name = basename(object->l_name);
    if (space == LM_ID_BASE && starts_with(name, DRIVER)) driver_path = object->l_name;
    if (starts_with(name, DRIVER) || starts_with(name, MONITOR)) {
        *cookie = BEHIND_THE_GATE;
        return LA_FLG_BINDTO;
    }
    if (bypasses(object)) has_bypass = true;
    return LA_FLG_BINDFROM;
}

PUBLIC uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                              unsigned *flags, const char *name) {
    (void)index, (void)flags;
    bool is_way_in = *to == BEHIND_THE_GATE && *from != BEHIND_THE_GATE;
    if (!is_way_in || ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT) return symbol->st_value;
    return stub_for(symbol->st_value, name);
}
