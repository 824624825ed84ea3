/* A libnvidia-ml for the real pynvml to load. sitecustomize.py sets the variables. */
#include <stdio.h>
#include <string.h>

enum { OK = 0, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef struct { unsigned long long energy_mj, used_bytes, power_mw, busy_percent, processes; } Card;
typedef struct { unsigned pid; unsigned long long used_bytes; unsigned instances[2]; } Process;

int count, cuda_version;
Card cards[8];

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = cuda_version; return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strncpy(out, "580.1", size); return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
    int index;
    if (sscanf(uuid, "GPU-simulated-%d", &index) != 1 || index >= count) return NOT_FOUND;
    *out = &cards[index];
    return OK;
}

int nvmlDeviceGetPowerUsage(Card *card, unsigned *out) { *out = card->power_mw; return OK; }

int nvmlDeviceGetTotalEnergyConsumption(Card *card, unsigned long long *out) {
    *out = card->energy_mj;
    return OK;
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned *gpu_and_memory) {
    gpu_and_memory[0] = card->busy_percent;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Card *card, unsigned long long *total_free_and_used) {
    total_free_and_used[2] = card->used_bytes;
    return OK;
}

/* As in a container, the ids are not those that the processes know themselves by. */
int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *size, Process *out) {
    unsigned room = *size;
    *size = card->processes;
    if (room < card->processes) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < card->processes; at++) out[at].pid = 5000000 + at;
    return OK;
}
