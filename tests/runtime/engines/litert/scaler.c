/* An external delegate that takes each NEG of four floats, and multiplies by its option `factor` instead.
 * LiteRT's wheel has no headers, so the leading fields of its structures are declared here. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NEG = 59, DELEGATE = 51, ALLOWS_DYNAMIC_TENSORS = 1 };

typedef struct { int size, data[64]; } Ints;
typedef struct { int64_t type; float *data; char rest[96]; } Tensor;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; float *factor; } Node;
typedef struct { void *init, *free, *prepare, *invoke, *profiling; int code; const char *name; void *rest[8]; } Kernel;
typedef struct { void *data, *prepare, *buffer_functions[3]; int64_t flags; void *rest[8]; float factor; } Delegate;
typedef struct { Delegate *delegate; Ints *nodes; } Partition;
typedef struct Context {
    size_t tensor_count;
    int (*get_plan)(struct Context *, Ints **);
    Tensor *tensors;
    void *others[4];
    int (*get_node)(struct Context *, int, Node **, Kernel **);
    int (*replace)(struct Context *, Kernel, Ints *, Delegate *);
} Context;

static void *init(Context *context, Partition *partition) {
    float *factor = malloc(sizeof *factor);
    *factor = 1;
    for (int i = 0; i < partition->nodes->size; i++) *factor *= partition->delegate->factor;
    return factor;
}

static void release(Context *context, void *factor) { free(factor); }

static int invoke(Context *context, Node *node) {
    float *x = context->tensors[node->inputs->data[0]].data, *y = context->tensors[node->outputs->data[0]].data;
    for (int i = 0; i < 4; i++) y[i] = x[i] * *node->factor;
    return 0;
}

static int prepare(Context *context, Delegate *delegate) {
    Ints *plan, taken = {0};
    Node *node;
    Kernel *kernel;
    context->get_plan(context, &plan);
    for (int i = 0; i < plan->size; i++) {
        context->get_node(context, plan->data[i], &node, &kernel);
        if (kernel->code == NEG) taken.data[taken.size++] = plan->data[i];
    }
    Kernel ours = {.init = init, .free = release, .invoke = invoke, .code = DELEGATE, .name = "Scaler"};
    return context->replace(context, ours, &taken, delegate);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
    Delegate settings = {.prepare = prepare, .flags = ALLOWS_DYNAMIC_TENSORS, .factor = 2};
    for (int i = 0; i < count; i++) {
        if (!strcmp(keys[i], "factor")) settings.factor = atof(values[i]);
        else if (!strcmp(keys[i], "static")) settings.flags = 0;
        else return report("unknown option"), NULL;
    }
    return memcpy(malloc(sizeof settings), &settings, sizeof settings);
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
