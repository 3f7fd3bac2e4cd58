package chaos

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// snapshot is what the kernel and the kubelet reported at one instant. The daemon is never asked.
type snapshot struct {
	// opens and holds map the name of a device file to the notebooks that can open it, and to those that have it open.
	opens, holds map[string][]string
	// allocations maps a device's UUID to the pods that the kubelet has allocated it to.
	allocations map[string][]string
	// targets maps each slave pod to the notebook that it is for. It is nil if the API server did not answer in time.
	targets map[string]string
}

// checker takes snapshots, one at a time.
type checker struct {
	node *testnode.Node

	mu sync.Mutex
	// exempt lists the devices whose reservation a fault has just removed. They may be in use without a reservation
	// until the fault has seen them recover.
	exempt []device
}

// check takes a snapshot, and returns the violations in it. An error means that no snapshot could be taken.
func (c *checker) check() (snapshot, []string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.take()
	if err != nil {
		return s, nil, err
	}
	var violations []string
	for _, d := range devices() {
		if users := s.users(d.files...); len(users) > 1 {
			violations = append(violations, fmt.Sprintf("%s has two owners: %v", d.uuid, users))
		}
	}
	return s, append(violations, s.unreservedUses(c.exempt)...), nil
}

func (c *checker) setExempt(devices []device) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exempt = devices
}

func (c *checker) take() (snapshot, error) {
	args := []string{"DAEMON_PID_SCRIPT=" + c.node.DaemonPIDScript(), filepath.Join(c.node.Checkout, "test/chaos/snapshot.sh")}
	for _, container := range c.node.Containers() {
		if slices.Contains(notebooks(), container.Pod) {
			args = append(args, fmt.Sprintf("%s:%d", container.Pod, container.PID))
		}
	}
	cmd := c.node.Command(args...)
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return snapshot{}, err
	}
	s := snapshot{opens: map[string][]string{}, holds: map[string][]string{}}
	for lines := bufio.NewScanner(stdout); lines.Scan() && lines.Text() != "end"; {
		fields := strings.Fields(lines.Text())
		into := map[string]map[string][]string{"opens": s.opens, "holds": s.holds}[fields[1]]
		into[fields[2]] = append(into[fields[2]], fields[0])
	}
	var err error
	s.allocations, err = c.node.Allocations()
	s.targets = c.targets()
	return s, errors.Join(err, stdin.Close(), cmd.Wait())
}

// targets gives up early, because the daemon is suspended meanwhile and the API server may hang.
func (c *checker) targets() map[string]string {
	answer := make(chan map[string]string, 1)
	go func() {
		pods, _ := c.node.Pods(testnode.SlaveNamespace) // After an error, every slave pod has an unknown target.
		targets := map[string]string{}
		for _, pod := range pods {
			if targets[pod.Name] = pod.Annotations["gpuhotplug.io/target-pod"]; pod.Annotations["gpuhotplug.io/placeholder"] != "" {
				targets[pod.Name] = queue
			}
		}
		answer <- targets
	}()
	select {
	case targets := <-answer:
		return targets
	case <-time.After(300 * time.Millisecond):
		return nil
	}
}

// isEmpty reports whether no device is allocated or in use. The kubelet's allocations also have the units of on-demand pods.
func (s snapshot) isEmpty() bool {
	return len(s.opens)+len(s.holds) == 0 && !slices.ContainsFunc(devices(), func(d device) bool { return len(s.allocations[d.uuid]) > 0 })
}

// users returns the notebooks that can open any of the device files, or have one open.
func (s snapshot) users(files ...string) (users []string) {
	for _, file := range files {
		users = slices.Concat(users, s.opens[file], s.holds[file])
	}
	slices.Sort(users)
	return slices.Compact(users)
}

// unknown is the target of a slave pod that could not be read, and queue that of a placeholder, whose GPU nobody may use.
const unknown, queue = "an unknown pod", "the queue"

// reservedFor returns the notebook whose slave pod has the device, or "" if no slave pod has it.
func (s snapshot) reservedFor(d device) string {
	for _, pod := range s.allocations[d.uuid] {
		if name, isSlave := strings.CutPrefix(pod, testnode.SlaveNamespace+"/"); isSlave {
			return cmp.Or(s.targets[name], unknown)
		}
	}
	return ""
}

// unreservedUses describes each use of a device by a notebook that has no reservation for it.
// The MIG devices share their parent's device file, so a reservation for any of them covers that file.
func (s snapshot) unreservedUses(exempt []device) (uses []string) {
	var migOwners []string
	for _, d := range devices() {
		owner := s.reservedFor(d)
		if slices.ContainsFunc(exempt, func(e device) bool { return e.uuid == d.uuid }) {
			owner = unknown
		}
		if d.resource == migResource {
			migOwners = append(migOwners, owner)
		}
		for _, user := range s.users(d.files...) {
			if owner != unknown && owner != user {
				uses = append(uses, fmt.Sprintf("%s has %s, which the kubelet has allocated to %v", user, d.uuid, s.allocations[d.uuid]))
			}
		}
	}
	for _, user := range s.users(migParent) {
		if !slices.Contains(migOwners, unknown) && !slices.Contains(migOwners, user) {
			uses = append(uses, fmt.Sprintf("%s has the parent of the MIG devices, which are reserved for %q", user, migOwners))
		}
	}
	return uses
}

// leaks fails if a reservation is unused, or if a notebook's control devices do not match its reservations.
// A revoked device that is still held counts as used: it stays reserved, and the control devices stay too.
func (s snapshot) leaks() error {
	var owners []string
	for _, d := range devices() {
		owner := s.reservedFor(d)
		if owner == "" || owner == queue {
			continue
		}
		owners = append(owners, owner)
		if !slices.Contains(s.users(d.files...), owner) && (d.resource != migResource || !slices.Contains(s.holds[migParent], owner)) {
			return fmt.Errorf("%s is reserved for %s, which neither holds it nor can open it", d.uuid, owner)
		}
		if d.resource == migResource && slices.Contains(s.opens[d.files[0]], owner) && !slices.Contains(s.opens[migParent], owner) {
			return fmt.Errorf("%s can open %s, but not its parent", owner, d.uuid)
		}
	}
	for _, notebook := range notebooks() {
		for _, control := range []string{"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"} {
			if opens := slices.Contains(s.opens[control], notebook); opens != slices.Contains(owners, notebook) {
				return fmt.Errorf("%s opens %s: %v, while GPUs are reserved for %v", notebook, control, opens, owners)
			}
		}
	}
	return nil
}
