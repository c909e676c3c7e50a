/* Times the operators that one thread dispatches, through a RecordFunction callback of that thread.
 *
 * It uses none of PyTorch's headers and links none of its libraries: clock.py passes three functions in, and
 * proves in a child process that the layouts below are those of the installed build.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_READINGS = 1 << 16, SCRIPT_BYTES = 1 << 20, MAX_DEPTH = 64, MAX_NAME_BYTES = 120 };

/* The first five fields are mirrored in clock.py. For each reading, the script has one string: the name of the
 * operator that began, or an empty one if the innermost operator ended. */
typedef struct {
    int64_t readings, script_bytes, lost_operators;
    int64_t *times_ns;
    char *script;
    int64_t depth;
    const void *open[MAX_DEPTH];
} Tape;

/* at::RecordFunctionCallback */
typedef struct {
    void (*begin)(void);
    void (*end)(const void *function, void *context);
    double sampling_probability;
    bool scopes[10], needs_inputs, needs_outputs, needs_ids;
} Callback;

static uint64_t (*add_callback)(Callback);
static void (*remove_callback)(uint64_t);
static const char *(*name_of)(const void *function);

/* PyTorch copies a thread's callbacks to the threads that work for it. They have no tape, and record nothing. */
static __thread Tape *current;
static __thread uint64_t handle;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Inside other operators, these only make views and reserve memory. They are over half of all calls. */
static bool is_bookkeeping(const char *name) {
    static const char *const names[] = {
        "as_strided", "empty", "view", "transpose", "t", "expand", "resolve_conj", "reshape", "_unsafe_view",
        "empty_like", "empty_strided", "_reshape_alias", "select", "slice", "narrow", "permute", "squeeze",
        "unsqueeze", "alias", "detach", "resize_", "as_strided_", "resolve_neg", "result_type", "to",
    };
    if (strncmp(name, "aten::", 6)) return false;
    name += 6;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (*name == *names[i] && !strcmp(name, names[i])) return true;
    return false;
}

__attribute__((used)) static void note_begin(const void *function) {
    Tape *tape = current;
    if (!tape) return;
    const char *name = name_of(function);
    if (!*name || (tape->depth && is_bookkeeping(name))) return;
    /* The room that is held back is for the ends of the open operators. */
    if (tape->readings + MAX_DEPTH + 1 >= MAX_READINGS || tape->depth == MAX_DEPTH ||
        tape->script_bytes + MAX_NAME_BYTES + MAX_DEPTH + 1 >= SCRIPT_BYTES) {
        tape->lost_operators++;
        return;
    }
    /* The name is copied, because that of an autograd Function or a compiled region dies with its call. */
    size_t length = strnlen(name, MAX_NAME_BYTES);
    memcpy(tape->script + tape->script_bytes, name, length);
    tape->script_bytes += length;
    tape->script[tape->script_bytes++] = 0;
    tape->open[tape->depth++] = function;
    tape->times_ns[tape->readings++] = now_ns();
}

/* The callback returns an empty unique_ptr. Its caller passes the room for that in a way that C cannot name. */
#ifdef __aarch64__
__attribute__((visibility("hidden"))) void begin(void);
__asm__(".pushsection .text\n.balign 4\n.globl begin\n.hidden begin\n.type begin, %function\n"
        "begin:\n"
        "hint 34\n" /* a landing pad, where indirect calls need one */
        "str xzr, [x8]\n"
        "b note_begin\n"
        ".popsection");
#else
static void **begin(void **result, const void *function) {
    *result = NULL;
    note_begin(function);
    return result;
}
#endif

/* It also ends the operators inside this one that are still open, as one that went on elsewhere would be. */
static void end(const void *function, void *context) {
    (void)context;
    Tape *tape = current;
    int64_t level = tape ? tape->depth - 1 : -1;
    while (level >= 0 && tape->open[level] != function) level--;
    for (; level >= 0 && tape->depth > level; tape->depth--) {
        tape->times_ns[tape->readings++] = now_ns();
        tape->script[tape->script_bytes++] = 0;
    }
}

void optap_connect(void *add, void *remove, void *name) {
    add_callback = add, remove_callback = remove, name_of = name;
}

/* A tape is never freed, so no thread can be left writing to freed memory. Pages cost nothing until used. */
Tape *optap_new_tape(void) {
    Tape *tape = calloc(1, sizeof(Tape) + MAX_READINGS * sizeof(int64_t) + SCRIPT_BYTES);
    if (tape) {
        tape->times_ns = (int64_t *)(tape + 1);
        tape->script = (char *)(tape->times_ns + MAX_READINGS);
    }
    return tape;
}

/* Have this thread go on writing to `tape`, or to none if that is NULL. */
void optap_resume(Tape *tape) {
    if (tape && !current) /* the first scope is that of operators */
        handle = add_callback((Callback){(void (*)(void))begin, end, 1.0, {true}, false, false, false});
    if (current && !tape) remove_callback(handle);
    current = tape;
}

void optap_start(Tape *tape) {
    tape->readings = tape->script_bytes = tape->lost_operators = tape->depth = 0;
    optap_resume(tape);
}
