/* Written by rollcast export. FMI 2.0 co-simulation round {{ name }}_step. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "{{ stem }}.c"

#define JOINED(a, b) a##b
#define EXPANDED(a, b) JOINED(a, b)
#ifdef FMI2_FUNCTION_PREFIX
#define FMI(function) EXPANDED(FMI2_FUNCTION_PREFIX, function)
#else
#define FMI(function) function
#endif
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif

enum { OK = 0, DISCARD = 2, FAILED = 3, CO_SIMULATION = 1 };

#define SAMPLE_TIME {{ seconds | literal }}
#define REALS {{ starts | length }}
#define OUTPUT {{ places[unit.output[0]] }}

/* A value reference is a place in `reals`. */
typedef struct {
    {{ name }}_memory memory;
    double reals[REALS], began, samples;
    int flags, initialising;
} Instance;

static const double STARTS[REALS] = {
    {{ starts | map("literal") | listed }}};

static void sample(Instance *own)
{
    double given[REALS];
    memcpy(given, own->reals, sizeof given);
{% if unit.inputs.get("signals") and unit.inputs.signals.size %}
{% set width = unit.inputs.signals.columns | length %}
    /* Past the preview that is given, a signal holds. */
    for (int i = {{ places.signals + width }}; i < {{ places.signals + unit.inputs.signals.size }}; i++) {
        if (isnan(given[i])) given[i] = given[i - {{ width }}];
    }
{% endif %}
    own->flags = {{ name }}_step(&own->memory,
{% for port in unit.inputs %}
        given + {{ places[port] }},
{% endfor %}
        own->reals + OUTPUT);
    own->samples++;
}

/* The outputs before the first step. */
static void initialise(Instance *own)
{
{% if unit.is_plant %}
    memcpy(own->reals + OUTPUT, own->reals + {{ places.start }}, {{ unit.output[1].size }} * sizeof(double));
{% else %}
    sample(own);
    {{ name }}_reset(&own->memory);
    own->samples = 0;
{% endif %}
}

EXPORT const char *FMI(fmi2GetTypesPlatform)(void) { return "default"; }
EXPORT const char *FMI(fmi2GetVersion)(void) { return "2.0"; }

EXPORT int FMI(fmi2Reset)(void *instance)
{
    Instance *own = instance;
    memset(own, 0, sizeof *own);
    memcpy(own->reals, STARTS, sizeof STARTS);
    {{ name }}_reset(&own->memory);
    return OK;
}

EXPORT void *FMI(fmi2Instantiate)(const char *label, int type, const char *guid,
    const char *resources, const void *callbacks, int visible, int logging)
{
    void *own = type == CO_SIMULATION && guid && !strcmp(guid, "{{ guid }}")
        ? malloc(sizeof(Instance)) : NULL;
    (void)label, (void)resources, (void)callbacks, (void)visible, (void)logging;
    if (own) FMI(fmi2Reset)(own);
    return own;
}

EXPORT void FMI(fmi2FreeInstance)(void *instance) { free(instance); }

EXPORT int FMI(fmi2SetupExperiment)(void *instance, int has_tolerance, double tolerance,
    double start, int has_stop, double stop)
{
    (void)has_tolerance, (void)tolerance, (void)has_stop, (void)stop;
    ((Instance *)instance)->began = start;
    return OK;
}

EXPORT int FMI(fmi2EnterInitializationMode)(void *instance)
{
    ((Instance *)instance)->initialising = 1;
    return OK;
}

EXPORT int FMI(fmi2ExitInitializationMode)(void *instance)
{
    initialise(instance);
    ((Instance *)instance)->initialising = 0;
    return OK;
}

EXPORT int FMI(fmi2GetReal)(void *instance, const unsigned *places, size_t count, double *values)
{
    Instance *own = instance;
    if (own->initialising) initialise(own);
    for (size_t i = 0; i < count; i++) {
        if (places[i] >= REALS) return FAILED;
        values[i] = own->reals[places[i]];
    }
    return OK;
}

EXPORT int FMI(fmi2SetReal)(void *instance, const unsigned *places, size_t count,
    const double *values)
{
    for (size_t i = 0; i < count; i++) {
        if (places[i] >= OUTPUT) return FAILED;
        ((Instance *)instance)->reals[places[i]] = values[i];
    }
    return OK;
}

EXPORT int FMI(fmi2GetInteger)(void *instance, const unsigned *places, size_t count, int *values)
{
    Instance *own = instance;
    if (own->initialising) initialise(own);
    for (size_t i = 0; i < count; i++) {
        if (places[i] != REALS) return FAILED;
        values[i] = own->flags;
    }
    return OK;
}

{% if unit.is_plant %}
/* A sample is taken as its period ends, under the inputs that were held until then. */
{% else %}
/* A sample is taken as its period begins, and its outputs are held. */
{% endif %}
EXPORT int FMI(fmi2DoStep)(void *instance, double time, double step, int no_return)
{
    Instance *own = instance;
    const double periods = (time + step - own->began) / SAMPLE_TIME;
    (void)no_return;
    if (!isfinite(periods)) return FAILED;
    while (own->samples < periods - {{ "(1 - 1e-6)" if unit.is_plant else "1e-6" }}) sample(own);
    return OK;
}

EXPORT int FMI(fmi2GetFMUstate)(void *instance, void **state)
{
    if (!*state && !(*state = malloc(sizeof(Instance)))) return FAILED;
    memcpy(*state, instance, sizeof(Instance));
    return OK;
}

EXPORT int FMI(fmi2SetFMUstate)(void *instance, void *state)
{
    memcpy(instance, state, sizeof(Instance));
    return OK;
}

EXPORT int FMI(fmi2FreeFMUstate)(void *instance, void **state)
{
    (void)instance;
    free(*state);
    *state = NULL;
    return OK;
}

/* The standard asks for these too, though there is nothing for them to do. */
{% for function, parameters, status in idle %}
EXPORT int FMI(fmi2{{ function }})(void *instance{% for kind in parameters %}, {{ kind }} p{{ loop.index }}{% endfor %})
{
    (void)instance{% for kind in parameters %}, (void)p{{ loop.index }}{% endfor %};
    return {{ status }};
}
{% endfor %}
