package chaos

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// strike brings one random fault, and returns when the node is fit for the next.
func (r *run) strike() {
	faults := map[string]func(){
		"daemon killed":             func() { r.node.AwaitReady(); r.node.Signal(testnode.Daemon, "KILL") },
		"daemon restarted":          func() { r.node.Exec("systemctl", "restart", testnode.Daemon) },
		"ledger corrupted":          r.corruptLedger,
		"container killed":          r.killContainer,
		"pod replaced":              r.replacePod,
		"slave pod evicted":         r.evictSlave,
		"slave pod force-deleted":   func() { r.forceDeleteSlave(false) },
		"force-delete with a rival": func() { r.forceDeleteSlave(true) },
		"ordinary pod":              func() { defer r.rival(1 + r.random.IntN(2))(); r.idle() },
		"device nodes removed":      r.removeNodes,
		"daemon-reload":             func() { r.node.Exec("systemctl", "daemon-reload") },
		"runtime restarted":         func() { r.restart("containerd") },
		"device plugin restarted":   func() { r.restart("nvidia-device-plugin") },
		"API server hung":           func() { r.hang("kube-apiserver") },
		"scheduler hung":            func() { r.hang("kube-scheduler") },
		"runtime hung":              func() { r.hang("containerd") },
	}
	if r.node.Cgroup == "v1" { // the kubelet of the v2 node cannot be restarted
		faults["kubelet restarted"] = r.restartKubelet
	}
	// The kubelet and the scheduler wait ever longer, up to a minute, to come back to an API server that keeps failing.
	if time.Since(r.apiServerKilled) > 150*time.Second {
		faults["API server killed"] = r.killAPIServer
	}
	names := append(slices.Sorted(maps.Keys(faults)), "daemon killed", "daemon killed")
	name := pick(r.random, names)
	r.Logf("%s %s", time.Now().Format(time.StampMilli), name)
	r.count("fault: " + name)
	faults[name]()
}

// idle lets the operators run into a fault for a while.
func (r *run) idle() { pause(r.Context(), r.random, 6*time.Second) }

func (r *run) hang(unit string) {
	r.node.Signal(unit, "STOP")
	defer r.node.Signal(unit, "CONT")
	r.idle()
}

func (r *run) killAPIServer() {
	r.apiServerKilled = time.Now()
	r.node.Signal("kube-apiserver", "KILL")
	r.idle()
	r.node.AwaitReady()
	r.node.RunPod(testnode.NewPod("canary")) // the scheduler and the kubelet are back too
	r.remove("canary")
}

func (r *run) restart(unit string) {
	r.node.Exec("systemctl", "restart", unit)
	r.node.AwaitReady()
}

// restartKubelet is exempt from the check for reservations: the kubelet answers before it knows its pods,
// and may fail slave pods that do not run yet.
func (r *run) restartKubelet() {
	r.checker.expose(map[int]bool{0: true, 1: true, 2: true, 3: true})
	defer r.checker.expose(nil)
	r.restart("kubelet")
	r.idle()
	r.awaitCovered()
}

func (r *run) corruptLedger() {
	r.node.AwaitReady()
	r.node.Sh(`systemctl kill --signal KILL "$1"; systemctl stop "$1"; truncate --size 40 /var/lib/gpuhotplug/ledger.json; systemctl start "$1"`, testnode.Daemon)
	r.node.AwaitReady()
}

func (r *run) container(pod string) (testnode.Container, bool) {
	running := r.node.Containers()
	if i := slices.IndexFunc(running, func(c testnode.Container) bool { return c.Pod == pod }); i >= 0 {
		return running[i], true
	}
	return testnode.Container{}, false
}

// killContainer replaces a pod that has restarted before, to stay clear of the kubelet's growing back-off.
func (r *run) killContainer() {
	name := pick(r.random, notebooks())
	pod, err := r.node.Pod("default", name)
	if err != nil {
		r.Fatal(err)
	}
	if statuses := pod.Status.ContainerStatuses; len(statuses) == 0 || statuses[0].RestartCount > 0 {
		pod = r.replace(name)
	}
	c := r.node.AwaitPod(pod)
	r.node.Exec("kill", "-s", "KILL", strconv.Itoa(c.PID))
	r.node.Await("the container has restarted", func() error {
		if now, ok := r.container(name); !ok || now.ID == c.ID {
			return errors.New("it has not")
		}
		return nil
	})
}

func (r *run) replacePod() { r.replace(pick(r.random, notebooks())) }

func (r *run) replace(name string) *corev1.Pod {
	r.remove(name)
	pod := r.node.CreatePod(notebook(name))
	r.node.AwaitPod(pod)
	return pod
}

func (r *run) remove(name string) {
	r.node.DeletePod("default", name)
	r.node.Await("pod "+name+" is gone", func() error {
		pod, err := r.node.Pod("default", name)
		if errors.Is(err, testnode.ErrNotFound) {
			return nil
		}
		_, runs := r.container(name)
		return errors.Join(err, fmt.Errorf("its container runs: %v, and its status is %+v", runs, pod.Status))
	})
}

func (r *run) removeNodes() {
	if c, ok := r.container(pick(r.random, notebooks())); ok {
		r.node.ExecIn(c, "sh", "-c", "rm -f /dev/nvidia*")
	}
}

// evictSlave picks a slave pod that runs. The eviction of any other has the window of a force-delete.
func (r *run) evictSlave() {
	if running := slices.DeleteFunc(r.node.SlavePods(), func(p corev1.Pod) bool { return p.Status.Phase != corev1.PodRunning }); len(running) > 0 {
		r.node.DeletePod(testnode.SlaveNamespace, pick(r.random, running).Name)
	}
}

func (r *run) forceDeleteSlave(withRival bool) {
	r.node.AwaitReady()
	if withRival {
		defer r.rival(1)()
	}
	books, err := r.node.Allocations()
	if err != nil {
		r.Fatal(err)
	}
	slaves := r.node.SlavePods()
	if len(slaves) == 0 {
		return
	}
	name, exposed := pick(r.random, slaves).Name, map[int]bool{}
	for gpu := range gpus {
		exposed[gpu] = slices.Contains(books[uuid(gpu)], testnode.SlaveNamespace+"/"+name)
	}
	if !slices.Contains(slices.Collect(maps.Values(exposed)), true) {
		return // too young to be in the books that were read
	}
	r.checker.expose(exposed)
	defer r.checker.expose(nil)
	start := time.Now()
	r.node.ForceDeletePod(testnode.SlaveNamespace, name)
	r.node.Await("the kubelet has dropped the slave pod", func() error {
		books, err := r.node.Allocations()
		if slices.Contains(slices.Concat(slices.Collect(maps.Values(books))...), testnode.SlaveNamespace+"/"+name) {
			return errors.New("it has not")
		}
		return err
	})
	r.longestWindow = max(r.longestWindow, r.awaitCovered().Sub(start))
	r.count("windows opened by a force-delete")
}

// rival creates an ordinary pod that asks for GPUs. The function that it returns checks that it was not failed, and removes it.
func (r *run) rival(count int) (finish func()) {
	r.node.CreatePod(testnode.NewPod("rival", testnode.WithGPUs(count)))
	return func() {
		pod, err := r.node.Pod("default", "rival")
		if err != nil || pod.Status.Phase == corev1.PodFailed {
			r.Errorf("VIOLATION: an ordinary pod failed admission: %s (error %v)", pod.Status.Message, err)
		}
		r.remove("rival")
	}
}
