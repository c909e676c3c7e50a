/* Times the kernels of an ordinary onnxruntime session, inside the application's own call.
 *
 * Every kernel is a C++ object with a virtual Compute. `stand_in` puts `timed` into that slot of each vtable, for good.
 * A thread that has started a tape for a session then gets the start and the end of each of that session's kernels.
 * After `scan_tape`, their outputs are also searched for NaN and infinity, between one kernel and the next.
 * All other calls pass straight through. clock.py finds the vtables, and proves the layouts that are assumed here.
 *
 * A thread's tapes are its own and last as long as it does. Nothing here keeps a pointer into Python's memory, so a call
 * that never reaches `stop_tape` harms nothing. Build with -fexceptions, since a kernel may throw.
 */
#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))

#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* glibc 2.34 moved these from libpthread into libc, unchanged but under a new version. Asking for the first
 * version lets a wheel that is built on a new system load on an old one, whose Python has libpthread. */
#if __GLIBC__ == 2 && __GLIBC_MINOR__ >= 34 && defined(__x86_64__)
__asm__(".symver pthread_key_create, pthread_key_create@GLIBC_2.2.5");
__asm__(".symver pthread_setspecific, pthread_setspecific@GLIBC_2.2.5");
#elif __GLIBC__ == 2 && __GLIBC_MINOR__ >= 34 && defined(__aarch64__)
__asm__(".symver pthread_key_create, pthread_key_create@GLIBC_2.17");
__asm__(".symver pthread_setspecific, pthread_setspecific@GLIBC_2.17");
#endif

enum {
    CLASS_SLOTS = 1 << 14,
    COMPUTE_SLOT = 2, /* it follows the two destructors */
    MAX_ROWS = 1 << 15,
    MAX_NESTED_ROWS = 1 << 14, /* so that a long Loop leaves room for the kernels after it */
    MAX_SHAPE_WORDS = 1 << 18,
    MAX_SIGHTINGS = 1 << 16,
    TAPES_PER_THREAD = 4, /* the call of one session may lie inside that of another */
    MAX_NAMES_BYTES = 1 << 16,
};

/* Places in OrtApi, the table of onnxruntime's C functions, which only ever grows. */
enum {
    TENSOR_DATA = 51, GET_INPUT = 90, RELEASE_STATUS = 93, INPUT_COUNT = 230, OUTPUT_COUNT = 231, INPUT_NAME = 232,
    OUTPUT_NAME = 233, NODE_NAME = 244, OPERATOR_TYPE = 393, TYPE_AND_SHAPE = 414,
};

/* ONNX's numbers for element types. */
enum { FLOAT32 = 1, FLOAT16 = 10, FLOAT64 = 11, BFLOAT16 = 16 };

/* The beginnings of onnxruntime's own objects. */
typedef struct { size_t index; } Node;
typedef struct { const char ***vtable; } Provider;
typedef struct {
    void *attributes;
    Node *node;
    void *definition;
    Provider *provider;
    void *weights, *value_indexes;
    uintptr_t owner; /* the address of a member of the InferenceSession, which subgraphs share */
} KernelInfo;
typedef struct { void **vtable; KernelInfo *info; } Kernel;
typedef struct {
    void *vtable, *frame, *kernel, *thread_pool, *logger;
    int first_input, first_implicit_input, first_output;
} Context;

/* A Status is one pointer, which is null for success. C++ returns it through memory, as C does only with a large struct. */
typedef struct { void *state, *padding[2]; } Status;
typedef Status (*Compute)(Kernel *, Context *);

typedef struct { Kernel *kernel; int32_t depth, is_failed; } Row;
typedef struct { uintptr_t owner; int64_t count; Kernel *kernels[]; } Setup;
typedef struct { void *value; int type; size_t rank; const int64_t *sizes; } Tensor;
/* A tensor that holds NaN, infinity or numbers so large that a sum may overflow. `place` counts the kernel's inputs and
 * then its outputs. `peak` is its largest finite magnitude, as a share of the first that its type cannot hold. */
typedef struct { int64_t row, place, type, nans, plus_infinities, minus_infinities; double peak; } Sighting;
typedef struct {
    int serial, is_spoilt, has_displaced, depth, is_scanning, skips_shapes;
    int64_t row_count, nested_count, known_count, shape_words, sighting_count;
    struct { uint64_t signature; int64_t dropped, start_ns, end_ns, times_ns[MAX_ROWS][2]; } result;
    Row rows[MAX_ROWS];
    Kernel *known[MAX_ROWS]; /* in order of address: the kernels whose shapes need not be read */
    int64_t shapes[MAX_SHAPE_WORDS];
    struct { uint64_t signature; Sighting sightings[MAX_SIGHTINGS]; } scan;
} Tape;
typedef struct {
    int last_serial;
    uintptr_t owners[TAPES_PER_THREAD]; /* zero where the tape is off */
    Tape *tapes[TAPES_PER_THREAD];
} Thread;
typedef struct { Tape *tape; int serial, is_failed; int64_t row; } Call;

#define ANY_OWNER ((uintptr_t)1)

static struct { void **vtable; Compute original; } classes[CLASS_SLOTS];
static int class_count;
static void **api;
static void *(*new_bytes)(const void *, ssize_t);
static pthread_key_t thread_key;
static __thread Thread *this_thread;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static uint64_t mixed(uint64_t signature, uint64_t value) {
    uint64_t product = (signature ^ value) * 0x9E3779B97F4A7C15u;
    return product ^ (product >> 29);
}

static void sign(Tape *tape, uint64_t value) { tape->result.signature = mixed(tape->result.signature, value); }

/* Shapes and names */

static int succeeded(void *status) {
    if (status) ((void (*)(void *))api[RELEASE_STATUS])(status);
    return !status;
}

static size_t count_of(int function, Kernel *kernel) {
    size_t count = 0;
    succeeded(((void *(*)(KernelInfo *, size_t *))api[function])(kernel->info, &count));
    return count;
}

/* Return one of the frame's values. The type is 0 if it is no tensor, or absent.
 * The C API gives an output only to a caller that knows its shape, so each value poses as a context's first input. */
static Tensor tensor_at(const Context *context, int place) {
    Context posing = *context;
    Tensor found = {0};
    posing.first_input = place;
    if (succeeded(((void *(*)(Context *, size_t, void **))api[GET_INPUT])(&posing, 0, &found.value)) && found.value) {
        void *(*read)(void *, int *, const int64_t **, size_t *) = api[TYPE_AND_SHAPE];
        if (succeeded(read(found.value, &found.type, &found.sizes, &found.rank))) return found;
    }
    return (Tensor){0};
}

/* Append the type, rank and sizes of one of the frame's values. */
static int64_t *append_shape(int64_t *next, const int64_t *end, const Context *context, int place) {
    Tensor tensor = tensor_at(context, place);
    if (next + 2 + tensor.rank > end) return NULL;
    *next++ = tensor.type;
    *next++ = tensor.rank;
    for (size_t axis = 0; axis < tensor.rank; axis++) *next++ = tensor.sizes[axis];
    return next;
}

/* Append the kernel's address, the number of words that follow, its number of inputs, and its inputs and outputs. */
static void append_shapes(Tape *tape, Kernel *kernel, const Context *context) {
    int64_t *first = tape->shapes + tape->shape_words, *end = tape->shapes + MAX_SHAPE_WORDS;
    if (end - first < 3) return;
    int inputs = count_of(INPUT_COUNT, kernel), outputs = count_of(OUTPUT_COUNT, kernel);
    int64_t *next = first + 3;
    for (int i = 0; next && i < inputs; i++) next = append_shape(next, end, context, context->first_input + i);
    for (int i = 0; next && i < outputs; i++) next = append_shape(next, end, context, context->first_output + i);
    if (!next) return;
    first[0] = (intptr_t)kernel;
    first[1] = next - first - 2;
    first[2] = inputs;
    tape->shape_words = next - tape->shapes;
}

/* Add the kernel to the known ones. Return whether it was new. */
static int get_to_know(Tape *tape, Kernel *kernel) {
    int64_t low = 0, high = tape->known_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (tape->known[middle] == kernel) return 0;
        if ((uintptr_t)tape->known[middle] < (uintptr_t)kernel) low = middle + 1;
        else high = middle;
    }
    if (tape->known_count == MAX_ROWS) return 0;
    memmove(tape->known + low + 1, tape->known + low, (tape->known_count++ - low) * sizeof kernel);
    tape->known[low] = kernel;
    return 1;
}

/* Append one name and its zero byte. A name that does not fit is left empty. */
static char *append_name(char *next, const char *end, Kernel *kernel, int function, size_t index) {
    size_t size = end - next;
    void *status;
    if (!size) return next;
    if (function == INPUT_NAME || function == OUTPUT_NAME)
        status = ((void *(*)(KernelInfo *, size_t, char *, size_t *))api[function])(kernel->info, index, next, &size);
    else
        status = ((void *(*)(KernelInfo *, char *, size_t *))api[function])(kernel->info, next, &size);
    if (!succeeded(status)) *next = 0;
    return next + strlen(next) + 1;
}

/* Return three words: the index of the kernel's node, and its numbers of inputs and outputs. Then come names, each with
 * a zero byte: its provider's C++ class, its node, its operator, its inputs and its outputs. Its session must be alive. */
void *kernel_names(Kernel *kernel) {
    static struct { int64_t index, inputs, outputs; char names[MAX_NAMES_BYTES]; } found; /* the caller holds the GIL */
    const char **provider_type = kernel->info->provider->vtable[-1], *end = found.names + MAX_NAMES_BYTES;
    found.index = kernel->info->node->index;
    found.inputs = count_of(INPUT_COUNT, kernel);
    found.outputs = count_of(OUTPUT_COUNT, kernel);
    char *next = stpcpy(found.names, provider_type[1]) + 1;
    next = append_name(next, end, kernel, NODE_NAME, 0);
    next = append_name(next, end, kernel, OPERATOR_TYPE, 0);
    for (int64_t i = 0; i < found.inputs; i++) next = append_name(next, end, kernel, INPUT_NAME, i);
    for (int64_t i = 0; i < found.outputs; i++) next = append_name(next, end, kernel, OUTPUT_NAME, i);
    return new_bytes(&found, next - (char *)&found);
}

uintptr_t kernel_owner(Kernel *kernel) { return kernel->info->owner; }

/* Looking for NaN and infinity */

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((optimize("O3"), target_clones("avx2", "default")))
#elif !defined(__clang__)
#define VECTORISED __attribute__((optimize("O3")))
#else
#define VECTORISED
#endif

/* Define a function that returns whether some numbers are worth a sighting, and if so counts them into it. It reads their
 * bits as integers, which order as the magnitudes do, and so depends on no mode of the floating-point unit. */
#define DEFINE_SEARCH(name, Bits, FRACTION_BITS)                                                                         \
    VECTORISED static int name(const Bits *numbers, size_t count, Sighting *sighting) {                                  \
        const Bits magnitude = (Bits)-1 >> 1, doubling = (Bits)1 << FRACTION_BITS, infinity = magnitude - doubling + 1;  \
        const Bits minus_infinity = infinity | (Bits)~magnitude;                                                         \
        Bits peak = 0;                                                                                                   \
        for (size_t i = 0; i < count; i++) {                                                                             \
            Bits size = numbers[i] & magnitude;                                                                          \
            peak = size > peak ? size : peak;                                                                            \
        }                                                                                                                \
        if (peak < infinity - 3 * doubling) return 0;                                                                    \
        peak = 0;                                                                                                        \
        for (size_t start = 0; start < count; start += UINT16_MAX) { /* so that the narrowest counters will do */        \
            size_t end = count - start < UINT16_MAX ? count : start + UINT16_MAX;                                        \
            Bits nans = 0, plus = 0, minus = 0;                                                                          \
            for (size_t i = start; i < end; i++) {                                                                       \
                Bits size = numbers[i] & magnitude, finite_size = size & (Bits)-(size < infinity);                       \
                nans += size > infinity, plus += numbers[i] == infinity, minus += numbers[i] == minus_infinity;          \
                peak = finite_size > peak ? finite_size : peak;                                                          \
            }                                                                                                            \
            sighting->nans += nans, sighting->plus_infinities += plus, sighting->minus_infinities += minus;              \
        }                                                                                                                \
        int halvings = (infinity >> FRACTION_BITS) - (peak >> FRACTION_BITS);                                            \
        sighting->peak = halvings > 3 ? 0 : (1 + (double)(peak % doubling) / doubling) / (1 << halvings);                \
        return 1;                                                                                                        \
    }

DEFINE_SEARCH(search_float16, uint16_t, 10)
DEFINE_SEARCH(search_bfloat16, uint16_t, 7)
DEFINE_SEARCH(search_float32, uint32_t, 23)
DEFINE_SEARCH(search_float64, uint64_t, 52)

/* Search one of the frame's values, and note what is there. Return whether it holds NaN or infinity. */
static int search_value(Tape *tape, const Context *context, int value, int64_t row, int place) {
    Tensor tensor = tensor_at(context, value);
    int type = tensor.type;
    void *data = NULL;
    size_t count = 1;
    if (type != FLOAT32 && type != FLOAT16 && type != FLOAT64 && type != BFLOAT16) return 0;
    if (!succeeded(((void *(*)(void *, void **))api[TENSOR_DATA])(tensor.value, &data)) || !data) return 0;
    for (size_t axis = 0; axis < tensor.rank; axis++) count *= tensor.sizes[axis];
    Sighting found = {.row = row, .place = place, .type = type};
    int is_notable = type == FLOAT32   ? search_float32(data, count, &found)
                     : type == FLOAT16 ? search_float16(data, count, &found)
                     : type == FLOAT64 ? search_float64(data, count, &found)
                                       : search_bfloat16(data, count, &found);
    if (!is_notable || tape->sighting_count == MAX_SIGHTINGS) return 0;
    if (!tape->sighting_count) tape->scan.signature = 0;
    int kinds = (found.nans > 0) | (found.plus_infinities > 0) << 1 | (found.minus_infinities > 0) << 2;
    tape->scan.sightings[tape->sighting_count++] = found;
    tape->scan.signature = mixed(mixed(tape->scan.signature, row << 32 | place), (int)(8 * found.peak) << 3 | kinds);
    return kinds != 0;
}

/* The inputs of a kernel with a bad output are searched too, since they may be the request's own. */
static void search_kernel(Tape *tape, Kernel *kernel, const Context *context, int64_t row) {
    int inputs = count_of(INPUT_COUNT, kernel), outputs = count_of(OUTPUT_COUNT, kernel), is_bad = 0;
    for (int i = 0; i < outputs; i++) is_bad |= search_value(tape, context, context->first_output + i, row, inputs + i);
    for (int i = 0; is_bad && i < inputs; i++) search_value(tape, context, context->first_input + i, row, i);
}

/* The stand-in for Compute */

static unsigned slot_of(void **vtable) {
    unsigned slot = (uintptr_t)vtable / sizeof(void *) % CLASS_SLOTS;
    while (classes[slot].vtable && classes[slot].vtable != vtable) slot = (slot + 1) % CLASS_SLOTS;
    return slot;
}

static Tape *tape_for(Kernel *kernel) {
    Thread *thread = this_thread;
    for (int i = 0; thread && i < TAPES_PER_THREAD; i++) {
        uintptr_t owner = thread->owners[i];
        if (owner && (owner == kernel->info->owner || owner == ANY_OWNER)) return thread->tapes[i];
    }
    return NULL;
}

static Call begin_call(Tape *tape, Kernel *kernel) {
    int depth = tape->depth++;
    if (tape->row_count == MAX_ROWS || (depth && tape->nested_count == MAX_NESTED_ROWS)) {
        tape->result.dropped++;
        return (Call){tape, tape->serial, 1, -1};
    }
    int64_t row = tape->row_count++;
    /* Two greenlets have called the session at once, and the second run on this tape may be either's. */
    if (tape->has_displaced && row && kernel == tape->rows[0].kernel) tape->is_spoilt = 1;
    tape->nested_count += depth > 0;
    tape->rows[row] = (Row){kernel, depth, 0};
    sign(tape, (uintptr_t)kernel);
    tape->result.times_ns[row][0] = now_ns();
    return (Call){tape, tape->serial, 1, row};
}

/* It also runs while a C++ exception passes. */
static void end_call(Call *call) {
    Tape *tape = call->tape;
    if (tape->serial != call->serial) return; /* the kernel ran Python code, which took the tape over */
    tape->depth--;
    if (call->row < 0) return;
    tape->result.times_ns[call->row][1] = now_ns();
    if (call->is_failed) {
        tape->rows[call->row].is_failed = 1;
        sign(tape, call->row + 1);
    }
}

__attribute__((used, visibility("hidden"))) void **timed(void **status, Kernel *kernel, Context *context) {
    Compute original = classes[slot_of(kernel->vtable)].original;
    Tape *tape = tape_for(kernel);
    if (!tape) {
        *status = original(kernel, context).state;
        return status;
    }
    int64_t row = -1; /* it stays so unless the kernel succeeds and is on the tape */
    {
        __attribute__((cleanup(end_call))) Call call = begin_call(tape, kernel);
        *status = original(kernel, context).state;
        call.is_failed = *status != NULL;
        if (!call.is_failed && tape->serial == call.serial) row = call.row;
    }
    if (row < 0 || context->kernel != kernel) return status;
    if (!tape->skips_shapes && get_to_know(tape, kernel)) append_shapes(tape, kernel, context);
    if (tape->is_scanning && !tape->depth) search_kernel(tape, kernel, context, row);
    return status;
}

#ifdef __aarch64__
/* Here the room for the Status comes in x8, and not as the first argument. */
__attribute__((visibility("hidden"))) void compute_entry(void);
__asm__(".pushsection .text\n"
        ".balign 4\n"
        ".globl compute_entry\n"
        ".hidden compute_entry\n"
        ".type compute_entry, %function\n"
        "compute_entry:\n"
        "    hint 34\n" /* bti c, which older assemblers lack */
        "    mov x2, x1\n"
        "    mov x1, x0\n"
        "    mov x0, x8\n"
        "    b timed\n"
        ".popsection\n");
#else
#define compute_entry timed
#endif

/* Tapes. Python calls these with the GIL held. */

static void free_thread(void *pointer) {
    Thread *thread = pointer;
    this_thread = NULL;
    for (int i = 0; i < TAPES_PER_THREAD; i++)
        if (thread->tapes[i]) munmap(thread->tapes[i], sizeof(Tape));
    free(thread);
}

/* Choose the tape that is on for this session already, or else one that is off, or else the oldest. */
static int place_for(Thread *thread, uintptr_t owner) {
    int oldest = 0;
    for (int i = 0; i < TAPES_PER_THREAD; i++)
        if (thread->owners[i] == owner) return i;
    for (int i = 0; i < TAPES_PER_THREAD; i++) {
        if (!thread->owners[i]) return i;
        if (thread->tapes[i]->serial < thread->tapes[oldest]->serial) oldest = i;
    }
    return oldest;
}

static int place_of(int serial) {
    for (int i = 0; this_thread && i < TAPES_PER_THREAD; i++)
        if (this_thread->tapes[i] && this_thread->tapes[i]->serial == serial) return i;
    return -1;
}

static void wind_back(Tape *tape) {
    tape->is_spoilt = tape->depth = 0;
    tape->row_count = tape->nested_count = tape->known_count = tape->shape_words = tape->sighting_count = 0;
    tape->result.signature = tape->result.dropped = 0;
}

/* Record the kernels that the session runs on this thread. Return the tape's serial, or 0 if memory is lacking. */
int start_tape(const Setup *setup) {
    if (!this_thread) {
        if (!(this_thread = calloc(1, sizeof(Thread)))) return 0;
        pthread_setspecific(thread_key, this_thread);
    }
    Thread *thread = this_thread;
    int place = place_for(thread, setup->owner);
    if (!thread->tapes[place]) { /* only the pages that a run reaches take memory */
        void *pages = mmap(NULL, sizeof(Tape), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages == MAP_FAILED) return 0;
        madvise(pages, sizeof(Tape), MADV_NOHUGEPAGE);
        thread->tapes[place] = pages;
    }
    Tape *tape = thread->tapes[place];
    wind_back(tape);
    tape->is_scanning = tape->skips_shapes = 0;
    tape->has_displaced = thread->owners[place] == setup->owner;
    tape->known_count = setup->count < MAX_ROWS ? setup->count : MAX_ROWS;
    memcpy(tape->known, setup->kernels, tape->known_count * sizeof(Kernel *));
    tape->serial = thread->last_serial = thread->last_serial % INT32_MAX + 1;
    thread->owners[place] = setup->owner;
    tape->result.start_ns = now_ns();
    return tape->serial;
}

/* Also search the outputs of the outermost kernels, which must lie in the host's memory. */
void scan_tape(int serial, int skips_shapes) {
    int place = place_of(serial);
    if (place < 0) return;
    this_thread->tapes[place]->is_scanning = 1;
    this_thread->tapes[place]->skips_shapes = skips_shapes;
}

/* Return the tape's `result`, as far as it is filled, or no bytes if another call has taken the tape over. */
void *stop_tape(const Setup *setup, int serial) {
    int place = place_of(serial);
    if (place < 0) { /* this call's kernels may be on the other's tape */
        for (int i = 0; this_thread && i < TAPES_PER_THREAD; i++)
            if (this_thread->owners[i] == setup->owner) this_thread->tapes[i]->is_spoilt = 1;
        return new_bytes("", 0);
    }
    Tape *tape = this_thread->tapes[place];
    int is_of_this_session = this_thread->owners[place] == setup->owner;
    this_thread->owners[place] = 0;
    if (!is_of_this_session || tape->is_spoilt) return new_bytes("", 0);
    tape->result.end_ns = now_ns();
    sign(tape, tape->result.dropped > 0);
    return new_bytes(&tape->result, (char *)tape->result.times_ns[tape->row_count] - (char *)&tape->result);
}

/* onnxruntime has replaced the session inside a call, to run it again on other providers. */
void move_tape(const Setup *old, const Setup *new, int is_on_host) {
    for (int i = 0; this_thread && i < TAPES_PER_THREAD; i++)
        if (this_thread->owners[i] == old->owner) {
            wind_back(this_thread->tapes[i]);
            this_thread->tapes[i]->is_scanning &= is_on_host;
            this_thread->owners[i] = new->owner;
        }
}

/* These three read a tape that has been stopped. They return no bytes if it has been started again. */
void *tape_rows(int serial) {
    int place = place_of(serial);
    Tape *tape = place < 0 ? NULL : this_thread->tapes[place];
    return tape ? new_bytes(tape->rows, tape->row_count * sizeof(Row)) : new_bytes("", 0);
}

void *tape_shapes(int serial) {
    int place = place_of(serial);
    Tape *tape = place < 0 ? NULL : this_thread->tapes[place];
    return tape ? new_bytes(tape->shapes, tape->shape_words * sizeof(int64_t)) : new_bytes("", 0);
}

/* It gives no bytes either if nothing was sighted. */
void *tape_scan(int serial) {
    int place = place_of(serial);
    Tape *tape = place < 0 ? NULL : this_thread->tapes[place];
    if (!tape || !tape->sighting_count) return new_bytes("", 0);
    return new_bytes(&tape->scan, (char *)(tape->scan.sightings + tape->sighting_count) - (char *)&tape->scan);
}

/* Setting up */

typedef struct { uintptr_t code_start, code_end, relro_start, relro_end, base; } Segments;

static int note_segments(struct dl_phdr_info *library, size_t size, void *pointer) {
    Segments *found = pointer;
    if (library->dlpi_addr != found->base) return 0;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        uintptr_t start = found->base + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_GNU_RELRO) found->relro_start = start, found->relro_end = end;
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
        found->code_start = found->code_start ? found->code_start : start;
        found->code_end = end;
    }
    return 1;
}

/* Find a library's code, and its data that is read-only once relocated, where the vtables are. */
void find_segments(struct link_map *library, Segments *found) {
    *found = (Segments){.base = library->l_addr};
    dl_iterate_phdr(note_segments, found);
}

/* `bytes_maker` is PyBytes_FromStringAndSize. Return whether it worked. It is safe to repeat. */
int set_up(void **functions, void *bytes_maker) {
    if (!api && pthread_key_create(&thread_key, free_thread)) return 0;
    api = functions;
    new_bytes = bytes_maker;
    return 1;
}

/* Each original is noted before its slot changes, so other threads may be running kernels. Return whether it worked. */
int stand_in(void ***vtables, int count, const Segments *segments) {
    uintptr_t page_mask = ~(uintptr_t)(sysconf(_SC_PAGESIZE) - 1), start = segments->relro_start & page_mask;
    size_t size = (segments->relro_end & page_mask) - start; /* the loader leaves a last partial page writable */
    if (class_count + count >= CLASS_SLOTS || mprotect((void *)start, size, PROT_READ | PROT_WRITE)) return 0;
    for (int i = 0; i < count; i++) {
        unsigned slot = slot_of(vtables[i]);
        if (classes[slot].vtable) continue;
        classes[slot].original = vtables[i][COMPUTE_SLOT];
        classes[slot].vtable = vtables[i];
        class_count++;
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    for (int i = 0; i < count; i++) __atomic_store_n(&vtables[i][COMPUTE_SLOT], (void *)compute_entry, __ATOMIC_RELEASE);
    mprotect((void *)start, size, PROT_READ);
    return 1;
}

#endif
