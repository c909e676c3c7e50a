/* Times the nodes of a LiteRT interpreter while it runs, without the Python interpreter's lock.
 *
 * clock.py explains the method, and checks every layout below before any of this code touches an interpreter.
 */
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Only the leading fields of LiteRT's structures, from its c/common.h. */
typedef struct { int size, data[]; } IntArray;
typedef struct { IntArray *inputs, *outputs; } Node;
typedef struct { char type_and_data[16]; IntArray *dims; char rest[88]; } Tensor;
typedef struct Context Context;
typedef int (*Invoke)(Context *, Node *);
typedef struct { void *init, *free, *prepare; Invoke invoke; } Registration;
typedef int (*GetPlan)(Context *, IntArray **);
typedef int (*GetNode)(Context *, int, Node **, Registration **);

/* A node that ran or, if `what` is negative, an XNNPACK kernel whose name is at offset -1 - what. */
typedef struct { int64_t what, depth, start_ns, end_ns, status; } Record;

/* Python owns this memory, and reads it as an array of int64. To LiteRT it is a tflite::Profiler. */
typedef struct {
    void *const *methods;
    int64_t is_on, count, signature, capacity, depth, kernel_ns, names_used, names_capacity;
    char *names;
    Record records[];
} Tape;

struct Context {
    size_t tensor_count;
    GetPlan get_plan;
    Tensor *tensors;
    void *before_get_node[4];
    GetNode get_node;
    void *after_get_node[5];
    Tape *profiler;
};

static int64_t now_ns(void) {
    struct timespec time;
#ifdef __APPLE__
    clock_gettime(CLOCK_UPTIME_RAW, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Runs with the same signature had the same nodes, kernels and shapes. */
static void sign(Tape *tape, uint64_t value) {
    uint64_t mixed = ((uint64_t)tape->signature ^ value) * 0x9E3779B97F4A7C15u;
    tape->signature = (int64_t)(mixed ^ mixed >> 32);
}

static void sign_shapes(Tape *tape, const Context *context, const IntArray *tensors) {
    for (int i = 0; i < tensors->size; i++) {
        const IntArray *dims = tensors->data[i] < 0 ? NULL : context->tensors[tensors->data[i]].dims;
        uint64_t shape = 0;
        for (int axis = 0; dims && axis < dims->size; axis++) shape = shape * 1000003 + dims->data[axis] + 1;
        sign(tape, shape);
    }
}

/* Inner nodes get only the first half of the tape, so a long loop loses its later turns and nothing else. */
static Record *new_record(Tape *tape, int64_t what) {
    if (tape->count >= (tape->depth && what >= 0 ? tape->capacity / 2 : tape->capacity)) return NULL;
    Record *record = &tape->records[tape->count++];
    record->what = what;
    record->depth = tape->depth;
    record->status = 0;
    return record;
}

/* XNNPACK calls this for each kernel once a partition has run. It gives no start times. */
static void add_event(Tape *tape, const char *name, int type, uint64_t elapsed_us) {
    if (!tape->is_on || !tape->depth || !tape->kernel_ns || (type != 4 && type != 8)) return;
    Record *record = new_record(tape, -1 - tape->names_used);
    if (!record) return;
    record->start_ns = tape->kernel_ns;
    record->end_ns = tape->kernel_ns += (int64_t)elapsed_us * 1000;
    if (tape->names_used >= tape->names_capacity) return;
    char *copy = tape->names + tape->names_used, *last = tape->names + tape->names_capacity - 1;
    uint64_t hash = 0;
    while (*name && copy < last) hash = hash * 31 + (*copy++ = *name++);
    *copy++ = 0;
    tape->names_used = copy - tape->names;
    sign(tape, hash);
}

static int64_t nothing(void) { return 0; }

#define NOTHING_8 nothing, nothing, nothing, nothing, nothing, nothing, nothing, nothing
void *const optap_methods[] = {
    nothing, nothing, nothing, nothing, nothing, add_event, NOTHING_8, NOTHING_8, NOTHING_8,
};

static int timed(Invoke invoke, Context *context, Node *node) {
    Tape *tape = context->profiler;
    if (!tape || tape->methods != optap_methods) return invoke(context, node);
    if (!tape->is_on) { /* XNNPACK spends time on reporting whenever it sees a profiler */
        context->profiler = NULL;
        int status = invoke(context, node);
        context->profiler = tape;
        return status;
    }
    if (!tape->count) tape->signature = tape->depth = tape->names_used = 0;
    Record *record = new_record(tape, (int64_t)(intptr_t)node);
    tape->depth++;
    int64_t start_ns = tape->kernel_ns = record ? now_ns() : 0; /* 0 keeps its kernels off the tape too */
    int status = invoke(context, node);
    int64_t end_ns = now_ns();
    tape->depth--;
    if (record) {
        record->start_ns = start_ns;
        record->end_ns = end_ns;
        record->status = status;
        sign(tape, (uint64_t)(intptr_t)node + status);
        sign_shapes(tape, context, node->inputs);
        sign_shapes(tape, context, node->outputs);
    }
    return status;
}

/* One stand-in for each distinct kernel function. So a node finds its kernel even if LiteRT moves the node,
 * or its tape is gone. */
#define STAND_INS 512
static Invoke originals[STAND_INS];
#define EIGHT(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define SIXTY_FOUR(F, n) \
    EIGHT(F, n##0) EIGHT(F, n##1) EIGHT(F, n##2) EIGHT(F, n##3) \
    EIGHT(F, n##4) EIGHT(F, n##5) EIGHT(F, n##6) EIGHT(F, n##7)
#define ALL_IN_OCTAL(F) \
    SIXTY_FOUR(F, 00) SIXTY_FOUR(F, 01) SIXTY_FOUR(F, 02) SIXTY_FOUR(F, 03) \
    SIXTY_FOUR(F, 04) SIXTY_FOUR(F, 05) SIXTY_FOUR(F, 06) SIXTY_FOUR(F, 07)
#define DEFINE(n) static int stand_in_##n(Context *c, Node *node) { return timed(originals[n], c, node); }
#define LIST(n) stand_in_##n,
ALL_IN_OCTAL(DEFINE)
static const Invoke stand_ins[STAND_INS] = {ALL_IN_OCTAL(LIST)};

/* Puts a stand-in on each node of the execution plan that has none. Python's lock keeps callers apart. */
void optap_wrap(Context *context, GetPlan get_plan, GetNode get_node) {
    IntArray *plan;
    Node *node;
    Registration *registration;
    if (get_plan(context, &plan)) return;
    for (int i = 0; i < plan->size; i++) {
        if (get_node(context, plan->data[i], &node, &registration)) continue;
        for (int n = 0; n < STAND_INS && registration->invoke && registration->invoke != stand_ins[n]; n++) {
            if (!originals[n]) originals[n] = registration->invoke;
            if (originals[n] == registration->invoke) {
                registration->invoke = stand_ins[n];
                break;
            }
        }
    }
}

/* A delegate that takes no operator changes nothing, and is still shown each subgraph's context. The two
 * getters are in a context only during this call, but work later too. */
static _Thread_local struct { Context *context; GetPlan get_plan; GetNode get_node; } *seen;
static _Thread_local int room;

void optap_collect(void *into, int capacity) {
    seen = into;
    room = capacity;
}

static int prepare(Context *context, void *delegate) {
    (void)delegate;
    if (room > 0) {
        seen->context = context;
        seen->get_plan = context->get_plan;
        seen->get_node = context->get_node;
        seen++, room--;
    }
    return 0;
}

struct {
    void *data;
    int (*prepare)(Context *, void *);
    void *buffer_functions[3];
    int64_t flags;
    void *zeros[16];
} optap_delegate = {.prepare = prepare, .flags = 1 /* it allows dynamic tensors */};
