/* A stand-in for libnvidia-ml.so.1. It maps the file that $STAND_IN_NVML names, which library.py
 * writes and whose layout it gives in state.h. Without that variable there is no driver. */
#include <fcntl.h>
#include <math.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "state.h"

enum { OK, UNINITIALIZED, INVALID, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9, TIMEOUT };
enum { UNKNOWN = 999 };

typedef unsigned int uint;
typedef unsigned long long u64;
typedef volatile struct Device *Handle;

static volatile struct Node *node;
static char mapped[4096];
static int opened;
static _Atomic int waiting;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static Handle board(Handle device) { return device - device->slot; }

static int enter(Handle device) {
    if (!opened) return UNINITIALIZED;
    __sync_fetch_and_add(&node->calls, 1);
    while (board(device)->hangs) usleep(5000);
    return node->error ? node->error : board(device)->error;
}

#define ENTER(device) do { int error = enter(device); if (error) return error; } while (0)
#define NEED(device, key) ENTER(device); if (isnan((double)device->key)) return UNSUPPORTED
#define GETTER(name, type, key, factor) \
    int nvmlDeviceGet##name(Handle d, type *out) { NEED(d, key); *out = d->key * factor; return OK; }
#define TEXT(name, key) \
    int nvmlDeviceGet##name(Handle d, char *out, uint size) { \
        ENTER(d); snprintf(out, size, "%s", (char *)d->key); return OK; \
    }

int nvmlInitWithFlags(uint flags) {
    const char *path = getenv("STAND_IN_NVML");
    if (!path) return NO_DRIVER;
    if (strcmp(path, mapped)) {
        int file = open(path, O_RDWR);
        if (file < 0) return NO_DRIVER;
        node = mmap(NULL, sizeof *node, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        snprintf(mapped, sizeof mapped, "%s", path);
    }
    if (node->error) return node->error;
    opened++;
    __sync_fetch_and_add(&node->clients, 1);
    return OK;
}

int nvmlShutdown(void) {
    if (!opened) return UNINITIALIZED;
    node->misuses += waiting;
    opened--;
    __sync_fetch_and_sub(&node->clients, 1);
    return OK;
}

int nvmlDeviceGetCount_v2(uint *count) {
    if (!opened) return UNINITIALIZED;
    *count = node->count;
    return node->error;
}

int nvmlDeviceGetHandleByIndex_v2(uint index, Handle *out) {
    if (index >= node->count) return INVALID;
    *out = &node->devices[index * SLOTS];
    return enter(*out);
}

TEXT(UUID, uuid)
TEXT(Name, name)
GETTER(MinorNumber, uint, minor, 1)
GETTER(GpuInstanceId, uint, instance, 1)
TEXT(Serial, serial)
GETTER(CurrPcieLinkWidth, uint, pcie_link_width, 1)
GETTER(MaxPcieLinkWidth, uint, pcie_link_width_max, 1)
GETTER(EnforcedPowerLimit, uint, power_limit_watts, 1000)
GETTER(CurrentClocksEventReasons, u64, throttle_reasons, 1)
GETTER(PcieReplayCounter, uint, pcie_replays, 1)
GETTER(EncoderUtilization, uint, encoder_percent, 1)
GETTER(DecoderUtilization, uint, decoder_percent, 1)

int nvmlDeviceGetPowerUsage(Handle d, uint *out) {
    NEED(d, power_watts);
    *out = d->power_watts * 1000;
    return d->sensors_fail ? UNKNOWN : OK;
}

int nvmlDeviceGetUtilizationRates(Handle d, uint *out) {
    NEED(d, gpu_util_percent);
    *out = d->gpu_util_percent;
    return d->sensors_fail ? UNKNOWN : OK;
}

int nvmlDeviceGetClockInfo(Handle d, uint clock, uint *out) {
    NEED(d, sm_clock_mhz);
    *out = d->sm_clock_mhz;
    return clock == 1 ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMaxClockInfo(Handle d, uint clock, uint *out) {
    NEED(d, sm_clock_max_mhz);
    *out = d->sm_clock_max_mhz;
    return clock == 1 ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMarginTemperature(Handle d, int *out) {
    NEED(d, margin_celsius);
    out[1] = d->margin_celsius;
    return OK;
}

int nvmlDeviceGetPcieThroughput(Handle d, uint receiving, uint *out) {
    NEED(d, pcie_tx_bytes_per_second);
    *out = (receiving ? d->pcie_rx_bytes_per_second : d->pcie_tx_bytes_per_second) / 1024;
    return OK;
}

struct Pci { char legacy[16]; uint domain, bus, device; };

int nvmlDeviceGetPciInfo_v3(Handle d, struct Pci *out) {
    ENTER(d);
    *out = (struct Pci){"", 0, 0x1A + (d - node->devices) / SLOTS, 0};
    return OK;
}

struct Field { uint id, scope; u64 at, latency; uint type, status, value, padding; };

int nvmlDeviceGetFieldValues(Handle d, int count, struct Field *fields) {
    ENTER(d);
    for (struct Field *f = fields; f < fields + count; f++) {
        double value = NAN;
        switch (f->id) {
        case 29: value = d->pages_retired_corrected; break;
        case 30: value = d->pages_retired_uncorrected; break;
        case 31: value = d->page_retirement_pending; break;
        case 230: value = d->recovery_action; break;
        /* Of the links that are up, every second one sleeps. */
        case 165: if (f->scope < NVLINKS) value = f->scope < d->nvlinks_up ? 1 + f->scope % 2 : 0;
        }
        f->status = isnan(value) ? UNSUPPORTED : OK;
        if (!f->status) f->value = value;
    }
    return OK;
}

int nvmlDeviceGetTotalEnergyConsumption(Handle d, u64 *out) {
    NEED(d, energy_millijoules);
    *out = d->energy_millijoules + (now() - node->started) * MILLIWATTS;
    return OK;
}

/* There is no nvmlDeviceGetTemperatureV, as in drivers before 565. */
int nvmlDeviceGetTemperature(Handle d, uint sensor, uint *out) {
    NEED(d, temperature_celsius);
    *out = d->temperature_celsius;
    return sensor ? INVALID : d->sensors_fail ? UNKNOWN : OK;
}

int nvmlDeviceGetTemperatureThreshold(Handle d, uint threshold, uint *out) {
    NEED(d, slowdown_celsius);
    *out = d->slowdown_celsius;
    return threshold == 1 ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(Handle d, u64 *out) {
    NEED(d, memory_used_mib);
    out[1] = d->memory_total_mib * 1048576;
    out[2] = d->slot ? 0 : d->memory_reserved_mib * 1048576;
    out[4] = d->memory_used_mib * 1048576;
    out[3] = out[1] - out[4];
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Handle d, uint uncorrected, uint lifetime, u64 *out) {
    ENTER(d);
    double counts[2][2] = {{d->ecc_corrected_volatile, d->ecc_corrected_lifetime},
                           {d->ecc_uncorrected_volatile, d->ecc_uncorrected_lifetime}};
    if (isnan(counts[uncorrected][lifetime])) return UNSUPPORTED;
    *out = counts[uncorrected][lifetime];
    return OK;
}

int nvmlDeviceGetRemappedRows(Handle d, uint *fixed, uint *unfixed, uint *pending, uint *failed) {
    NEED(d, rows_remapped_corrected);
    *fixed = d->rows_remapped_corrected;
    *unfixed = d->rows_remapped_uncorrected;
    *pending = d->row_remap_pending;
    *failed = d->row_remap_failed;
    return OK;
}

struct Process { uint pid; u64 memory; uint instance, compute_instance; };

int nvmlDeviceGetComputeRunningProcesses_v3(Handle d, uint *count, struct Process *out) {
    ENTER(d);
    uint room = *count, found = *count = d->pid_count;
    if (room < found) return TOO_SMALL;
    for (uint i = 0; i < found; i++)
        out[i] = (struct Process){d->pids[i], 1 << 20, d->slot ? d->instance : -1, d->slot ? 0 : -1};
    return OK;
}

int nvmlDeviceGetMigMode(Handle d, uint *current, uint *pending) {
    ENTER(d);
    *current = *pending = d->mig;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle d, uint *count) {
    ENTER(d);
    *count = SLOTS - 1;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle d, uint index, Handle *out) {
    ENTER(d);
    *out = d + 1 + index;
    return (*out)->uuid[0] ? OK : NOT_FOUND;
}

int nvmlDeviceGetP2PStatus(Handle one, Handle other, uint capability, uint *status) {
    ENTER(one);
    ENTER(other);
    *status = capability == 2 && one->island == other->island ? 0 : 5;
    return OK;
}

struct EventSet { int watched[GPUS], seen[GPUS]; };
struct Event { Handle device; u64 type, data; uint instance, compute_instance; };

int nvmlEventSetCreate(struct EventSet **set) {
    *set = calloc(1, sizeof **set);
    return OK;
}

int nvmlEventSetFree(struct EventSet *set) {
    node->misuses += waiting;
    free(set);
    return OK;
}

int nvmlDeviceRegisterEvents(Handle d, u64 types, struct EventSet *set) {
    ENTER(d);
    int index = (d - node->devices) / SLOTS;
    set->seen[index] = d->xid_count;
    set->watched[index] = types & 8;
    return OK;
}

/* A full queue drops its oldest events. Once it is empty, a lost GPU fails every wait at once. */
static int next_event(struct EventSet *set, struct Event *event) {
    int error = node->error;
    for (int index = 0; index < GPUS; index++) {
        Handle d = &node->devices[index * SLOTS];
        if (!set->watched[index]) continue;
        if (set->seen[index] < d->xid_count - LIST) set->seen[index] = d->xid_count - LIST;
        if (set->seen[index] < d->xid_count) {
            *event = (struct Event){d, 8, d->xids[set->seen[index]++ % LIST], -1, -1};
            return OK;
        }
        if (d->error) error = d->error;
    }
    return error ? error : TIMEOUT;
}

int nvmlEventSetWait_v2(struct EventSet *set, struct Event *event, uint milliseconds) {
    double end = now() + milliseconds / 1e3;
    struct timespec until = {end, (end - (time_t)end) * 1e9};
    int result;
    __sync_fetch_and_add(&node->waits, 1);
    waiting++;
    do result = next_event(set, event);
    while (result == TIMEOUT && !sem_timedwait((sem_t *)node->xid_raised, &until));
    waiting--;
    return result;
}

struct Sample { Handle device; double at; };
struct Metric { uint id, status; double value; char *names[3]; };
struct Request { uint version, count; struct Sample *older, *newer; struct Metric metrics[]; };

int nvmlGpmQueryDeviceSupport(Handle d, uint *support) {
    ENTER(d);
    support[1] = node->gpm;
    return OK;
}

int nvmlGpmSampleAlloc(struct Sample **sample) {
    *sample = calloc(1, sizeof **sample);
    __sync_fetch_and_add(&node->buffers, 1);
    return OK;
}

int nvmlGpmSampleFree(struct Sample *sample) {
    free(sample);
    __sync_fetch_and_sub(&node->buffers, 1);
    return OK;
}

int nvmlGpmSampleGet(Handle d, struct Sample *sample) {
    ENTER(d);
    *sample = (struct Sample){d, now()};
    return node->gpm ? OK : UNSUPPORTED;
}

int nvmlGpmMigSampleGet(Handle d, uint instance, struct Sample *sample) {
    for (int slot = 1; slot < SLOTS; slot++)
        if (d[slot].uuid[0] && d[slot].instance == instance) return nvmlGpmSampleGet(d + slot, sample);
    return INVALID;
}

int nvmlGpmMetricsGet(struct Request *request) {
    Handle d = request->older->device;
    if (request->version != 1 || !d || d != request->newer->device) return INVALID;
    if (request->newer->at - request->older->at <= 0.1) return INVALID;
    for (struct Metric *m = request->metrics; m < request->metrics + request->count; m++) {
        m->status = OK;
        switch (m->id) {
        case 1: m->value = d->engine_ratio * 100; break;
        case 2: m->value = d->sm_ratio * 100; break;
        case 5: m->value = d->tensor_ratio * 100; break;
        case 10: m->value = d->dram_ratio * 100; break;
        case 11: m->value = d->fp64_ratio * 100; break;
        case 12: m->value = d->fp32_ratio * 100; break;
        case 13: m->value = d->fp16_ratio * 100; break;
        case 4: m->value = d->integer_ratio * 100; break;
        case 20: m->value = d->pcie_tx_bytes_per_second / 1048576; break;
        case 21: m->value = d->pcie_rx_bytes_per_second / 1048576; break;
        default: m->status = UNSUPPORTED;
        }
    }
    return OK;
}
