/* The fields of alignloss_problem that only some losses take, by name. With this table, the layers
 * between a user and a kernel carry an option without knowing it. It is C, for the binding. */
#pragma once

#include <string.h>

#include "alignloss.h"

enum alignloss_option_type { ALIGNLOSS_INTEGER, ALIGNLOSS_REAL, ALIGNLOSS_LIST };

typedef struct alignloss_option {
  const char* name;
  enum alignloss_option_type type; /* int64_t, double or alignloss_list. */
  size_t offset;
} alignloss_option;

#define ALIGNLOSS_OPTION(field, type) {#field, type, offsetof(alignloss_problem, field)}
static const alignloss_option alignloss_options[] = {
    ALIGNLOSS_OPTION(clamp, ALIGNLOSS_REAL),
    ALIGNLOSS_OPTION(fastemit_lambda, ALIGNLOSS_REAL),
    ALIGNLOSS_OPTION(delay_penalty, ALIGNLOSS_REAL),
    ALIGNLOSS_OPTION(allow_blank_labels, ALIGNLOSS_INTEGER),
    ALIGNLOSS_OPTION(wildcard, ALIGNLOSS_INTEGER),
    ALIGNLOSS_OPTION(wildcard_log_prob, ALIGNLOSS_REAL),
    ALIGNLOSS_OPTION(durations, ALIGNLOSS_LIST),
    ALIGNLOSS_OPTION(sigma, ALIGNLOSS_REAL),
    ALIGNLOSS_OPTION(arc_steps, ALIGNLOSS_LIST),
    ALIGNLOSS_OPTION(best_path, ALIGNLOSS_INTEGER),
    ALIGNLOSS_OPTION(inputs, ALIGNLOSS_INTEGER),
    ALIGNLOSS_OPTION(input_indices, ALIGNLOSS_LIST),
};
#undef ALIGNLOSS_OPTION

/* NULL if there is none of that name. */
static inline const alignloss_option* alignloss_find_option(const char* name) {
  for (size_t i = 0; i < sizeof alignloss_options / sizeof *alignloss_options; ++i) {
    if (strcmp(alignloss_options[i].name, name) == 0) return alignloss_options + i;
  }
  return NULL;
}
