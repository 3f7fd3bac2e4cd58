package gpu

// Loaded fails unless the driver's kernel module is loaded. Unlike a call of NVML, it wakes no GPU
// and does not bind the process to a library, so it may be polled.
func (d *Driver) Loaded() error {
	_, err := d.readKernel()
	return err
}
