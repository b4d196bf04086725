/* This replays a recording of the live policy, and returns 0 if the
 * compiled one agrees. On a board with no printf, call {{ name }}_self_test with {{ NAME }}_NO_MAIN defined. */
#include <math.h>
#include <stddef.h>

#include "{{ stem }}.h"

{% for table, rows in tables.items() %}
static const double {{ table }}[][{{ rows[0] | length }}] = {
{% for row in rows %}
    { {{- row | map("literal") | listed -}} },
{% endfor %}
};
{% endfor %}

/* The number of steps that differ. */
int {{ name }}_self_test(void);

int {{ name }}_self_test(void)
{
    {{ name }}_memory memory;
    double found[{{ NAME }}_ACTION_SIZE];
    int step, i, failures = 0;

    {{ name }}_reset(&memory);
    for (step = 0; step < {{ steps }}; step++) {
        int agrees = (int)flags[step][0] == {{ name }}_step(&memory,
{% for port in unit.inputs %}
            {{ port ~ "[step]" if port in tables else "NULL" }},
{% endfor %}
            found);
        for (i = 0; i < {{ NAME }}_ACTION_SIZE; i++) {
            agrees = agrees && fabs(found[i] - action[step][i]) <= tolerance[step][i];
        }
        failures += !agrees;
    }
    return failures;
}

#ifndef {{ NAME }}_NO_MAIN
#include <stdio.h>

int main(void)
{
    const int failures = {{ name }}_self_test();
    printf("%d of {{ steps }} steps differ from the recording\n", failures);
    return failures != 0;
}
#endif
