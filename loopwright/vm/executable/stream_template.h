/* The model carries state, and each open model is one stream: a run goes on from the last one. The
 * state starts empty or as zeros, and a run that fails leaves it as it was. */

/* The positions that the stream holds. If nothing grows, the number of runs so far. */
static inline int64_t ${name}_length(const ${name}_model *model);

/* Goes back to the start, and frees the memory of the state. */
static inline void ${name}_reset(${name}_model *model);

/* Keeps only the first `length` positions. Returns 0, or else sets `error`. */
static inline int ${name}_truncate(${name}_model *model, int64_t length);

/* Gives an open model a copy of another's state. Returns 0, or else sets `error`. */
static inline int ${name}_copy(${name}_model *model, const ${name}_model *from);

/* What follows is the implementation of streams. */

/* A size is `axis` of the input at `place`. Without a place (-1) it is `axis` itself, or else, if
 * that is -1 too, it grows from 0. */
typedef struct {
    int64_t place, axis;
} ${name}_lw_source;

static const struct {
    int64_t item_bytes;
    int group;   /* of caches that are appended to in place; -1 if an output replaces it */
    int growing; /* the one axis that grows, or -1 */
    ${name}_lw_source axes[${NAME}_MAX_RANK];
} ${name}_lw_carried[] = {
${carried_rows}};

static const ${name}_lw_source ${name}_lw_counts[] = {${counts}{-1, 0}};

static inline int64_t ${name}_lw_size(${name}_lw_source source, const ${name}_tensor *inputs) {
    if (source.place >= 0)
        return inputs[source.place].shape[source.axis];
    return source.axis < 0 ? 0 : source.axis;
}

/* Gives `to`, which has its shape, new memory. That gets the first `held` positions of `from`, or
 * all of `from` if no axis grows, or zeros if there is no `from`. Returns 0 on success. */
static inline int ${name}_lw_fill(${name}_tensor *to, const ${name}_tensor *from, int place,
                                  int64_t held) {
    int axis = ${name}_lw_carried[place].growing;
    size_t lines = 1, width = (size_t)${name}_lw_carried[place].item_bytes, bytes = width;
    for (int i = 0; i < to->rank; i++) {
        if (__builtin_mul_overflow(bytes, (size_t)to->shape[i], &bytes))
            return 1;
        lines *= i < axis ? (size_t)to->shape[i] : 1;
        width *= i > axis ? (size_t)to->shape[i] : 1;
    }
    size_t padded = (bytes / ${ALIGNMENT} + 1) * ${ALIGNMENT};
    void *memory = padded > bytes ? aligned_alloc(${ALIGNMENT}, padded) : NULL;
    if (!memory)
        return 1;
    if (!from)
        memset(memory, 0, bytes);
    else if (axis < 0)
        memcpy(memory, from->data, bytes);
    for (size_t line = 0; from && axis >= 0 && held && line < lines; line++)
        memcpy((char *)memory + line * (size_t)to->shape[axis] * width,
               (const char *)from->data + line * (size_t)from->shape[axis] * width,
               (size_t)held * width);
    to->data = memory;
    return 0;
}

static inline int64_t ${name}_lw_held(const ${name}_model *model, int place) {
    int group = ${name}_lw_carried[place].group, axis = ${name}_lw_carried[place].growing;
    return group >= 0 ? model->lengths[group] : axis >= 0 ? model->state[place].shape[axis] : -1;
}

static inline int64_t ${name}_length(const ${name}_model *model) {
    int64_t longest = -1;
    for (int i = 0; i < ${carried_count}; i++)
        if (${name}_lw_held(model, i) > longest)
            longest = ${name}_lw_held(model, i);
    return longest < 0 ? model->runs : longest;
}

static inline void ${name}_reset(${name}_model *model) {
    for (int i = 0; i < ${carried_count}; i++)
        free((void *)(uintptr_t)model->state[i].data);
    memset(model->state, 0, sizeof model->state);
    memset(model->lengths, 0, sizeof model->lengths);
    model->runs = 0;
}

/* Frees the state that the last run replaced. That run's outputs could still point into it. */
static inline void ${name}_lw_free_replaced(${name}_model *model) {
    for (int i = 0; i < ${carried_count}; i++) {
        free((void *)(uintptr_t)model->replaced[i]);
        model->replaced[i] = NULL;
    }
}

/* Copies carried tensors, cut to `length` unless that is -1. Without the caches' `lengths`, the
 * caches keep their memory. */
static inline int ${name}_lw_copies(${name}_model *model, ${name}_tensor *to,
                                    const ${name}_tensor *from, const int64_t *lengths,
                                    int64_t length) {
    for (int i = 0; i < ${carried_count}; i++) {
        int group = ${name}_lw_carried[i].group, axis = ${name}_lw_carried[i].growing;
        to[i] = from[i];
        if (group >= 0 && !lengths)
            continue;
        if (axis >= 0 && length >= 0)
            to[i].shape[axis] = length;
        int64_t held = group >= 0 ? lengths[group] : axis >= 0 ? to[i].shape[axis] : 0;
        if (${name}_lw_fill(&to[i], &from[i], i, held)) {
            while (i--)
                if (lengths || ${name}_lw_carried[i].group < 0)
                    free((void *)(uintptr_t)to[i].data);
            return ${name}_lw_refuse(model, "out of memory for the stream's state");
        }
    }
    return 0;
}

static inline int ${name}_truncate(${name}_model *model, int64_t length) {
    ${name}_tensor kept[${carried_count}];
    int64_t held = ${name}_length(model);
    if (length < 0 || length > held)
        return ${name}_lw_refuse(model, "a stream cannot be truncated to more than its length");
    if (length == 0)
        ${name}_reset(model);
    if (length == 0 || length == held)
        return 0;
    for (int i = 0; i < ${carried_count}; i++)
        if (${name}_lw_held(model, i) != held)
            return ${name}_lw_refuse(model, "some of the state has no axis of these positions");
    if (${name}_lw_copies(model, kept, model->state, NULL, length))
        return 1;
    for (int i = 0; i < ${carried_count}; i++) {
        if (${name}_lw_carried[i].group >= 0)
            model->lengths[${name}_lw_carried[i].group] = length;
        else
            free((void *)(uintptr_t)model->state[i].data);
        model->state[i] = kept[i];
    }
    return 0;
}

static inline int ${name}_copy(${name}_model *model, const ${name}_model *from) {
    ${name}_tensor copies[${carried_count}];
    if (model == from)
        return 0;
    if (from->runs && ${name}_lw_copies(model, copies, from->state, from->lengths, -1))
        return 1;
    ${name}_reset(model);
    if (from->runs)
        memcpy(model->state, copies, sizeof copies);
    memcpy(model->lengths, from->lengths, sizeof model->lengths);
    model->runs = from->runs;
    return 0;
}

/* Starts the state if this is the first run, and gives each cache room for `lengths`. */
static inline int ${name}_lw_reserve(${name}_model *model, const ${name}_tensor *inputs,
                                     const int64_t *lengths) {
    if (!model->runs)
        ${name}_reset(model);
    for (int i = 0; i < ${carried_count}; i++) {
        ${name}_tensor *old = &model->state[i], made = *old;
        int group = ${name}_lw_carried[i].group, axis = ${name}_lw_carried[i].growing;
        if (!model->runs) {
            made.rank = ${name}_lw_ports[${NAME}_INPUTS + i].rank;
            for (int j = 0; j < made.rank; j++)
                made.shape[j] = ${name}_lw_size(${name}_lw_carried[i].axes[j], inputs);
        }
        if (group >= 0) {
            /* The capacity follows from the length alone, so a group's caches always agree. */
            made.shape[axis] = 256;
            while (made.shape[axis] < lengths[group] && made.shape[axis] < INT64_MAX / 2)
                made.shape[axis] *= 2;
        }
        if (model->runs && (group < 0 || made.shape[axis] == old->shape[axis]))
            continue;
        int64_t held = group >= 0 ? model->lengths[group] : 0;
        if (${name}_lw_fill(&made, model->runs || group >= 0 ? old : NULL, i, held))
            return ${name}_lw_refuse(model, "out of memory for the stream's state");
        free((void *)(uintptr_t)old->data);
        *old = made;
    }
    return 0;
}

static inline int ${name}_run(${name}_model *model, const ${name}_tensor *inputs,
                              ${name}_tensor *outputs) {
    ${name}_tensor given[${call_inputs}], made[${call_outputs} + 1];
    ${name}_tensor next[${carried_count}], copies[${carried_count}];
    int64_t lengths[${group_count} + 1] = {0};
    if (!model->session)
        return ${name}_lw_refuse(model, "the model is not open");
    memset(given, 0, sizeof given);
    for (int i = 0; i < ${NAME}_INPUTS; i++) {
        if (${name}_lw_check(model, &inputs[i], i))
            return 1;
        given[i] = inputs[i];
    }
    for (int i = 0; i < ${group_count}; i++) {
        ${name}_tensor *marker = &given[${NAME}_INPUTS + ${carried_count} + i];
        marker->data = marker;
        marker->rank = 2;
        marker->shape[0] = model->lengths[i];
        lengths[i] = model->lengths[i] + ${name}_lw_size(${name}_lw_counts[i], inputs);
    }
    if (${name}_lw_reserve(model, inputs, lengths))
        return 1;
    memcpy(given + ${NAME}_INPUTS, model->state, sizeof model->state);
    if (${name}_lw_call(model, given, made))
        return 1;
    for (int i = 0, output = ${NAME}_OUTPUTS; i < ${carried_count}; i++)
        next[i] = ${name}_lw_carried[i].group < 0 ? made[output++] : model->state[i];
    if (${name}_lw_copies(model, copies, next, NULL, -1))
        return 1;
    ${name}_lw_free_replaced(model);
    for (int i = 0; i < ${carried_count}; i++) {
        if (${name}_lw_carried[i].group < 0)
            model->replaced[i] = model->state[i].data;
        model->state[i] = copies[i];
    }
    for (int i = 0; i < ${NAME}_OUTPUTS; i++)
        outputs[i] = made[i];
    memcpy(model->lengths, lengths, sizeof lengths);
    model->runs++;
    return 0;
}

static inline void ${name}_close(${name}_model *model) {
    ${name}_reset(model);
    ${name}_lw_free_replaced(model);
    ${name}_lw_shut(model);
}
