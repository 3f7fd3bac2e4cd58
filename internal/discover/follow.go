package discover

import (
	"encoding/json"
	"fmt"
	"os"
	"sync"
)

// Follower tracks the kubelet across restarts and changes of its paths.
type Follower struct {
	host Host
	file string

	mu      sync.Mutex
	kubelet Kubelet
	paths   Paths
	// stored are the paths that were last read from or written to file.
	stored Paths
}

// Follow returns a follower that persists the last discovered paths in file. Otherwise a daemon that starts while the kubelet
// is down might fall back to an unrelated runtime, which would report that no container is running.
func Follow(host Host, file string) *Follower {
	f := &Follower{host: host, file: file}
	if text, err := os.ReadFile(file); err != nil || json.Unmarshal(text, &f.stored) != nil {
		f.stored = Paths{}
	}
	f.paths = host.Given.or(f.stored).or(Paths{CRISocket: defaultCRISocket, KubeletDir: defaultDir})
	return f
}

// Kubelet returns the running kubelet. It searches again only after the last kubelet has exited,
// so a change to the kubelet's settings takes effect when the kubelet restarts.
func (f *Follower) Kubelet() (Kubelet, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.kubelet.PID != 0 && f.host.startTime(f.kubelet.PID) == f.kubelet.startTime {
		return f.kubelet, nil
	}
	kubelet, err := f.host.Find()
	if err != nil {
		return Kubelet{}, err
	}
	f.kubelet, f.paths = kubelet, kubelet.Paths
	return kubelet, nil
}

// Paths returns the paths of the last kubelet that was seen, or else the defaults.
func (f *Follower) Paths() Paths {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.paths
}

// SavePaths persists the paths of the last kubelet that was seen, if they have changed.
func (f *Follower) SavePaths() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.kubelet.PID == 0 || f.paths == f.stored {
		return nil
	}
	text, err := json.Marshal(f.paths)
	if err == nil {
		err = os.WriteFile(f.file+".next", text, 0o600)
	}
	if err == nil {
		err = os.Rename(f.file+".next", f.file)
	}
	if err != nil {
		return fmt.Errorf("save the kubelet's paths: %w", err)
	}
	f.stored = f.paths
	return nil
}
