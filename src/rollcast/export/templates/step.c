/* Every step runs the same loops, whatever its inputs. */
#include <math.h>
#include <stdint.h>

#include "{{ stem }}.h"

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "a missing reading is a NaN: compile this without -ffast-math"
#endif

{% for table in code.tables.stored.values() %}
static const {{ table.c_type }} {{ table.name }}[] = {
    {{ table.entries | listed }}};
{% endfor %}

static {{ code.real }} narrowed(double value)
{
    return fabs(value) < 1e38 ? ({{ code.real }})value : NAN;
}

void {{ name }}_reset({{ name }}_memory *memory)
{
    long i;
    for (i = 0; i < {{ unit.memory }}; i++) memory->values[i] = 0;
}

int {{ name }}_step({{ name }}_memory *memory,
{% for port in unit.inputs %}
    const double *{{ port }},
{% endfor %}
    double *{{ unit.output[0] }})
{
    {{ code.real }} w[{{ code.size }}];
    long i;

    for (i = 0; i < {{ unit.memory }}; i++) w[{{ code.starts[0] }} + i] = memory->values[i];
{% for port, size, start, value in loads %}
{% if size %}
    for (i = 0; i < {{ size }}; i++) w[{{ start }} + i] = {{ port }} ? narrowed({{ value }}) : NAN;
{% else %}
    (void){{ port }};
{% endif %}
{% endfor %}

{% for statement in code.statements %}
    {{ statement }}
{% endfor %}

{% for statement in memory %}
    {{ statement }}
{% endfor %}
    for (i = 0; i < {{ unit.output[1].size }}; i++) {{ unit.output[0] }}[i] = (double){{ output }};
    return (int){{ flags }};
}
