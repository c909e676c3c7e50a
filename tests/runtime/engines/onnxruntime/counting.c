/* A custom-operator library. Its test.Abs adds to four floats how often its kernel has run, so that an answer
 * shows which session gave it. onnxruntime's wheel has no headers, so the calls go by their places in OrtApi. */
#include <stdint.h>
#include <stdlib.h>

enum { CREATE_DOMAIN = 26, ADD_OPERATOR = 27, ADD_DOMAIN = 28, GET_DATA = 51, GET_INPUT = 90, GET_OUTPUT = 91 };

static void **api;
#define CALL(place, ...) ((void *(*)(__VA_ARGS__))api[place])

static void *create(void) { return calloc(1, sizeof(int)); }
static const char *name(void) { return "Abs"; }
static const char *any_provider(void) { return NULL; }
static size_t one(void) { return 1; } /* as a count, and as the code of float */
static int plain(void) { return 0; }  /* a required input or output, in ordinary memory */

static void compute(int *runs, void *context) {
    void *input, *output;
    float *x, *y;
    int64_t size = 4;
    CALL(GET_INPUT, void *, size_t, void **)(context, 0, &input);
    CALL(GET_OUTPUT, void *, size_t, int64_t *, size_t, void **)(context, 0, &size, 1, &output);
    CALL(GET_DATA, void *, float **)(input, &x);
    CALL(GET_DATA, void *, float **)(output, &y);
    ++*runs;
    for (int i = 0; i < size; i++) y[i] = x[i] + *runs;
}

static struct { uint32_t version; void *functions[64]; } operator = {
    13, {create, name, any_provider, one, one, one, one, compute, free, plain, plain, plain}};

void *RegisterCustomOps(void *options, void **(*const *get_api)(uint32_t)) {
    void *domain;
    api = (*get_api)(1);
    CALL(CREATE_DOMAIN, const char *, void **)("test", &domain);
    CALL(ADD_OPERATOR, void *, void *)(domain, &operator);
    return CALL(ADD_DOMAIN, void *, void *)(options, domain);
}
