// An NVML that has one process list only in its first version, one only in its third, and lacks the last.
struct process {
  unsigned pid;
};

static int one(unsigned pid, unsigned *count, struct process *processes) {
  *count = 1;
  processes->pid = pid;
  return 0;
}

int nvmlInit(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *into) { return one(1, count, into); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(void *device, unsigned *count, void *into) { return one(2, count, into); }
