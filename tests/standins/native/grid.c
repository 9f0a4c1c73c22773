/* Runs retargeted AMDGPU IR over a grid, a work-item at a time, and checks each access that it makes.
 * The stand-ins' lock lets one grid run at a time, so the state is static. */
#include <setjmp.h>
#include <stdint.h>
#include <string.h>

/* amdgpu/retarget.py and amdgpu/grid.py mirror these. */
enum { OK, OUT_OF_BOUNDS, MISALIGNED, READ_ONLY, DIVISION, TRAP, TOO_MANY_OBJECTS };
enum { LOAD, STORE, ATOMIC };
enum { WIDTHS = 257 };

typedef struct {
    uint64_t address, size;
    char *data;
} region_t;

typedef struct {
    uint64_t address, size;   /* of the access that faulted */
    uint64_t widths[WIDTHS];  /* accesses to device memory, by their size in bytes */
} report_t;

enum { MAX_OBJECTS = 256, POISON = 0xA5 };

static jmp_buf on_fault;
static report_t *report;
static const region_t *allocations;
static uint64_t allocation_count;
static uint32_t ids[6]; /* work-item x, y, z, then workgroup x, y, z */
static char *implicit_arguments;

/* What a work-item reaches by its host address: allocas, constant tables and the kernarg segment. */
static struct {
    region_t region;
    int writable;
} objects[MAX_OBJECTS];
static int object_count;

void standin_fault(int kind) { _longjmp(on_fault, kind); }
uint32_t standin_id(int which) { return ids[which]; }
char *standin_implicit_arguments(void) { return implicit_arguments; }

void standin_expose(char *data, uint64_t size, int writable) {
    /* A function that is called again puts its allocas where they were. */
    int at = 0;
    while (at < object_count && objects[at].region.data != data) at++;
    if (at == MAX_OBJECTS) standin_fault(TOO_MANY_OBJECTS);
    if (at == object_count) object_count++;
    objects[at].region = (region_t){(uintptr_t)data, size, data};
    objects[at].writable = writable;
    if (writable) memset(data, POISON, size);
}

static int holds(const region_t *region, uint64_t address, uint64_t size) {
    return size <= region->size && address - region->address <= region->size - size;
}

/* Allocations are sorted by address. */
static const region_t *allocation_at(uint64_t address, uint64_t size) {
    uint64_t low = 0, high = allocation_count;
    while (low < high) {
        uint64_t middle = (low + high) / 2;
        if (allocations[middle].address <= address) low = middle + 1;
        else high = middle;
    }
    return low && holds(&allocations[low - 1], address, size) ? &allocations[low - 1] : 0;
}

/* Where the bytes at a kernel's address are on the host. */
char *standin_access(uint64_t address, uint64_t size, uint64_t alignment, int kind) {
    if (!size) return 0;
    report->address = address;
    report->size = size;
    if (address & (alignment - 1)) standin_fault(MISALIGNED);
    const region_t *allocation = allocation_at(address, size);
    if (allocation) {
        if (size < WIDTHS) report->widths[size]++;
        return allocation->data + (address - allocation->address);
    }
    if (kind == ATOMIC) standin_fault(OUT_OF_BOUNDS); /* It must reach global memory. */
    for (int at = 0; at < object_count; at++) {
        if (!holds(&objects[at].region, address, size)) continue;
        if (kind == STORE && !objects[at].writable) standin_fault(READ_ONLY);
        return (char *)(uintptr_t)address;
    }
    _longjmp(on_fault, OUT_OF_BOUNDS);
}

static uint64_t volume(const uint32_t *extent) { return (uint64_t)extent[0] * extent[1] * extent[2]; }

static void set_ids(uint32_t *id, const uint32_t *extent, uint64_t linear) {
    for (int axis = 0; axis < 3; axis++) {
        id[axis] = linear % extent[axis];
        linear /= extent[axis];
    }
}

/* The orders list the linear ids of the workgroups, and of the work-items in each, as they are to run. */
int standin_run_grid(void (*entry)(char *), const uint32_t *grid, const uint32_t *block,
                     const int64_t *block_order, const int64_t *thread_order, char *kernarg,
                     uint64_t kernarg_size, uint64_t implicit_offset, const region_t *regions,
                     uint64_t region_count, report_t *out) {
    report = out;
    allocations = regions;
    allocation_count = region_count;
    implicit_arguments = kernarg + implicit_offset;
    int fault = _setjmp(on_fault);
    if (fault) return fault;
    for (uint64_t group = 0; group < volume(grid); group++) {
        set_ids(ids + 3, grid, block_order[group]);
        for (uint64_t item = 0; item < volume(block); item++) {
            set_ids(ids, block, thread_order[item]);
            object_count = 0;
            standin_expose(kernarg, kernarg_size, 0);
            entry(kernarg);
        }
    }
    return OK;
}
