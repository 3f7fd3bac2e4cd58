package discover

import (
	"encoding/json"
	"fmt"
	"os"
	"sync"
)

// Follower keeps track of a kubelet that comes, goes and moves.
type Follower struct {
	host Host
	file string

	mu      sync.Mutex
	kubelet Kubelet
	paths   Paths
	// stored is what the file has.
	stored Paths
}

// Follow returns a follower that remembers in file what it last found. A daemon that starts while the kubelet
// is down must not ask an unrelated runtime, which would say that no container runs.
func Follow(host Host, file string) *Follower {
	f := &Follower{host: host, file: file}
	if text, err := os.ReadFile(file); err != nil || json.Unmarshal(text, &f.stored) != nil {
		f.stored = Paths{}
	}
	f.paths = host.Given.or(f.stored).or(Paths{CRISocket: defaultCRISocket, KubeletDir: defaultDir})
	return f
}

// Look returns the kubelet that runs. It searches only once the last one has ended,
// so an edit of a kubelet's settings counts from its restart.
func (f *Follower) Look() (Kubelet, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.kubelet.PID != 0 && f.host.started(f.kubelet.PID) == f.kubelet.started {
		return f.kubelet, nil
	}
	kubelet, err := f.host.Find()
	if err != nil {
		return Kubelet{}, err
	}
	f.kubelet, f.paths = kubelet, kubelet.Paths
	return kubelet, nil
}

// Paths returns those of the last kubelet that was seen, or else the usual ones.
func (f *Follower) Paths() Paths {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.paths
}

// Remember stores the paths of the last kubelet that was seen, if they are new.
func (f *Follower) Remember() error {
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
		return fmt.Errorf("remember where the kubelet is: %w", err)
	}
	f.stored = f.paths
	return nil
}
