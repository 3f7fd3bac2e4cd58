package api

// The codes of warnings about the driver's files and CUDA.
const (
	// WarnNoDriverFiles says that the container got the devices, but not the driver's libraries and tools.
	WarnNoDriverFiles = "no-driver-files"
	// WarnDriverShadowed says that a library of the image is found before the driver's.
	WarnDriverShadowed = "driver-shadowed"
	// WarnRestartCUDA names processes that will not see the new GPU if they have already initialised CUDA.
	WarnRestartCUDA = "restart-cuda"
	// WarnHiddenGPU says that CUDA_VISIBLE_DEVICES in the container's environment hides a GPU.
	WarnHiddenGPU = "hidden-gpu"
	// WarnFilesLeft says that the driver's files could not be removed from the container.
	WarnFilesLeft = "files-left"
)
