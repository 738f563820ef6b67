/* A stand-in libnvidia-ml.so.1. It gives the answers in the file "answers" beside it: see gpus.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
/* The order of a GPU's line in the file. */
enum { UTILIZATION, TRAFFIC, USED, RESERVED, TOTAL, CLOCK, REASONS,
       HANDLE_ERROR, UUID_ERROR, UTILIZATION_ERROR, MEMORY_ERROR, CLOCK_ERROR, REASONS_ERROR, FIELDS };
enum { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, VERSION_MISMATCH = 25, HANG = -1, CRASH = -2 };
enum { MOST_GPUS = 16, SM_CLOCK = 1, MEMORY_V2 = 0x02000028 };
typedef struct { long long field[FIELDS]; } Gpu;
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;

static Gpu gpus[MOST_GPUS];
static unsigned count;
static int initialized;

static FILE *beside(const char *name, const char *mode) {
    Dl_info self;
    char path[4096];
    dladdr(gpus, &self);
    int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/%s", folder, self.dli_fname, name);
    return fopen(path, mode);
}

static void note(const char *name) {
    FILE *file = beside(name, "a");
    fputc('.', file);
    fclose(file);
}

static int result(int error) {
    if (error == CRASH) raise(SIGKILL);
    if (error == HANG) note("hung");
    while (error == HANG) pause();
    return error;
}

static int refresh(void) {
    int error = 0;
    FILE *file = beside("answers", "r");
    fscanf(file, "%d %u", &error, &count);
    for (unsigned n = 0; n < count; n++)
        for (int i = 0; i < FIELDS; i++) fscanf(file, "%lld", &gpus[n].field[i]);
    fclose(file);
    return result(error);
}

int nvmlInitWithFlags(unsigned flags) {
    int error = refresh();
    initialized = !error;
    return error;
}

int nvmlShutdown(void) { return 0; }

/* A reading starts here, so all of its answers are from one version of the file. */
int nvmlDeviceGetCount_v2(unsigned *out) {
    if (!initialized) return UNINITIALIZED;
    int error = refresh();
    note("readings");
    *out = count;
    return error;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    if (index >= count) return INVALID_ARGUMENT;
    *out = gpus + index;
    return result(gpus[index].field[HANDLE_ERROR]);
}

int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) {
    snprintf(out, size, "GPU-a%x000000-0000-0000-0000-000000000000", (unsigned)(gpu - gpus));
    return result(gpu->field[UUID_ERROR]);
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, Rates *out) {
    *out = (Rates){gpu->field[UTILIZATION], gpu->field[TRAFFIC]};
    return result(gpu->field[UTILIZATION_ERROR]);
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *out) {
    u64 total = gpu->field[TOTAL], taken = gpu->field[USED] + gpu->field[RESERVED];
    *out = (Memory){total, total - taken, taken};
    return result(gpu->field[MEMORY_ERROR]);
}

int nvmlDeviceGetClockInfo(Gpu *gpu, unsigned type, unsigned *out) {
    *out = gpu->field[CLOCK];
    return type == SM_CLOCK ? result(gpu->field[CLOCK_ERROR]) : INVALID_ARGUMENT;
}

static int reasons(Gpu *gpu, u64 *out) {
    *out = gpu->field[REASONS];
    return result(gpu->field[REASONS_ERROR]);
}

#ifdef OLD_DRIVER
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *out) { return reasons(gpu, out); }
#else
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, u64 *out) { return reasons(gpu, out); }

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory2 *out) {
    u64 total = gpu->field[TOTAL], reserved = gpu->field[RESERVED], used = gpu->field[USED];
    if (out->version != MEMORY_V2) return VERSION_MISMATCH;
    *out = (Memory2){MEMORY_V2, total, reserved, total - reserved - used, used};
    return result(gpu->field[MEMORY_ERROR]);
}
#endif
