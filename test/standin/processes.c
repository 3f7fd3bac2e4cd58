// NVML's three process lists, from the processes file: "UUID PID compute|graphics|mps" a line.
#include <string.h>

#include "standin.h"

static const unsigned NO_MIG_INSTANCE = 0xFFFFFFFF;

// As in NVML, a buffer that is too small gets an error and the size that is needed.
static nvmlReturn_t list(const struct gpu *gpu, const char *wanted, unsigned *count, nvmlProcessInfo_t *infos) {
  FILE *file = open_state("processes");
  unsigned room = infos ? *count : 0, pid;
  char line[256], uuid[96], kind[16];
  *count = 0;
  while (next_line(file, line, sizeof line)) {
    if (sscanf(line, "%95s %u %15s", uuid, &pid, kind) != 3) {
      fprintf(stderr, "nvml stand-in: processes: want \"UUID PID compute|graphics|mps\", got \"%s\"\n", line);
      continue;
    }
    if (strcmp(uuid, gpu->uuid) != 0 || strcmp(kind, wanted) != 0) continue;
    if (*count < room) {
      infos[*count] = (nvmlProcessInfo_t){
          .pid = pid, .usedGpuMemory = 1 << 20, .gpuInstanceId = NO_MIG_INSTANCE, .computeInstanceId = NO_MIG_INSTANCE};
    }
    ++*count;
  }
  if (file) fclose(file);
  return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
  ENTER_DEVICE(device);
  return list(&gpu, "compute", count, infos);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
  ENTER_DEVICE(device);
  return list(&gpu, "graphics", count, infos);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                        nvmlProcessInfo_t *infos) {
  ENTER_DEVICE(device);
  return list(&gpu, "mps", count, infos);
}
