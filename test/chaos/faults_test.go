package chaos

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpuhotplug/gpuhotplug/test/testnode"
)

// injectFault injects one random fault, and returns when the node is ready for the next.
func (r *run) injectFault() {
	faults := map[string]func(){
		"daemon killed":             func() { r.node.AwaitReady(); r.node.SignalDaemon("KILL") },
		"daemon restarted":          r.restartDaemon,
		"ledger corrupted":          r.corruptLedger,
		"container killed":          r.killContainer,
		"pod replaced":              r.replacePod,
		"slave pod evicted":         r.evictSlave,
		"slave pod force-deleted":   func() { r.forceDeleteSlave(false) },
		"force-delete with a rival": func() { r.forceDeleteSlave(true) },
		"ordinary pod":              func() { defer r.rival(r.anyResource(), 1+r.random.IntN(2))(); r.letOperatorsRun() },
		"device files removed":      r.removeDeviceFiles,
		"GPUAttachments deleted":    func() { r.node.Try("kubectl", "delete", "gpuattachments", "--all", "--wait=false") }, // one may just have gone
		"daemon-reload":             func() { r.node.Exec("systemctl", "daemon-reload") },
		"runtime restarted":         func() { r.restart("containerd") },
		"API server hung":           func() { r.hang("kube-apiserver") },
		"scheduler hung":            func() { r.hang("kube-scheduler") },
		"runtime hung":              func() { r.hang("containerd") },
	}
	maps.Copy(faults, r.slowFaults())
	if r.node.UsesDRA() {
		maps.Copy(faults, r.draFaults())
	} else {
		faults["device plugin restarted"] = func() { r.restart(testnode.DevicePluginUnit) }
	}
	if r.node.Cgroup == "v1" { // The kubelet of the v2 node cannot be restarted.
		faults["kubelet restarted"] = r.restartKubelet
	}
	if r.node.Chart {
		faults["daemon's pod killed"] = r.killDaemonPod
	}
	// The kubelet and the scheduler back off for up to a minute from an API server that keeps failing.
	if time.Since(r.apiServerKilled) > 150*time.Second {
		faults["API server killed"] = r.killAPIServer
	}
	names := append(slices.Sorted(maps.Keys(faults)), "daemon killed", "daemon killed", "daemon killed")
	name := pick(r.random, names)
	r.Logf("%s %s", time.Now().Format(time.StampMilli), name)
	r.count("fault: " + name)
	faults[name]()
}

// letOperatorsRun gives the operators time to run into the current fault.
func (r *run) letOperatorsRun() { pause(r.Context(), r.random, 6*time.Second) }

func (r *run) hang(unit string) {
	r.node.Signal(unit, "STOP")
	defer r.node.Signal(unit, "CONT")
	r.letOperatorsRun()
}

func (r *run) killAPIServer() {
	r.apiServerKilled = time.Now()
	r.node.Signal("kube-apiserver", "KILL")
	r.letOperatorsRun()
	r.node.AwaitReady()
	r.node.RunPod(testnode.NewPod("canary")) // This shows that the scheduler and the kubelet have reconnected too.
	r.remove("canary")
}

func (r *run) restart(unit string) {
	r.node.Exec("systemctl", "restart", unit)
	r.node.AwaitReady()
}

// restartKubelet exempts every device from the check for reservations. A new kubelet answers before it knows its pods,
// and may fail slave pods that are not running yet.
func (r *run) restartKubelet() {
	r.checker.setExempt(devices())
	defer r.checker.setExempt(nil)
	r.node.Exec("systemctl", "restart", "kubelet")
	if r.node.UsesDRA() { // A new kubelet deletes the ResourceSlice, and a running driver can take over a minute to publish again.
		r.letOperatorsRun()
		r.node.Exec("systemctl", "restart", testnode.DRADriverUnit)
	}
	r.node.AwaitReady()
	r.letOperatorsRun()
	r.awaitReserved()
}

func (r *run) corruptLedger() {
	r.node.AwaitReady()
	start := r.node.KillDaemon()
	r.node.Exec("truncate", "--size", "40", stateDir+"/ledger.json")
	start()
	r.node.AwaitReady()
}

func (r *run) restartDaemon() {
	r.checkLog() // A pod's log is deleted with the pod.
	r.node.RestartDaemon()
}

// killDaemonPod kills all processes of the daemon's pod at once. It then replaces the pod, to avoid the kubelet's growing back-off.
func (r *run) killDaemonPod() {
	r.node.Exec("systemctl", "kill", "--signal", "KILL", r.node.AwaitDaemonPod().Scope)
	r.restartDaemon()
}

func (r *run) container(pod string) (testnode.Container, bool) {
	running := r.node.Containers()
	if i := slices.IndexFunc(running, func(c testnode.Container) bool { return c.Pod == pod }); i >= 0 {
		return running[i], true
	}
	return testnode.Container{}, false
}

// killContainer first replaces a pod that has restarted before, to avoid the kubelet's growing back-off.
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
	return r.startNotebook(name)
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

func (r *run) removeDeviceFiles() {
	if c, ok := r.container(pick(r.random, notebooks())); ok {
		r.node.ExecIn(c, "sh", "-c", "rm -f /dev/nvidia[0-9c]* /dev/nvidia-uvm* /dev/nvidia-caps/*")
	}
}

// evictSlave picks a running slave pod, since evicting any other removes the reservation at once, as a force-delete does.
func (r *run) evictSlave() {
	if running := slices.DeleteFunc(r.node.SlavePods(), func(p corev1.Pod) bool { return p.Status.Phase != corev1.PodRunning }); len(running) > 0 {
		r.node.DeletePod(testnode.SlaveNamespace, pick(r.random, running).Name)
	}
}

func (r *run) forceDeleteSlave(withRival bool) {
	r.node.AwaitReady()
	if withRival {
		defer r.rival(r.anyResource(), 1)()
		if r.node.UsesDRA() {
			defer r.retryPreparing("rival")()
		}
	}
	allocations, err := r.node.Allocations()
	if err != nil {
		r.Fatal(err)
	}
	slaves := r.node.SlavePods()
	if len(slaves) == 0 {
		return
	}
	name := pick(r.random, slaves).Name
	affected := slices.DeleteFunc(devices(), func(d device) bool {
		return !slices.Contains(allocations[d.uuid], testnode.SlaveNamespace+"/"+name)
	})
	if len(affected) == 0 {
		return // The slave pod is newer than the allocations that were read.
	}
	r.checker.setExempt(affected)
	defer r.checker.setExempt(nil)
	start := time.Now()
	r.node.ForceDeletePod(testnode.SlaveNamespace, name)
	r.node.Await("the kubelet has dropped the slave pod", func() error {
		allocations, err := r.node.Allocations()
		if slices.Contains(slices.Concat(slices.Collect(maps.Values(allocations))...), testnode.SlaveNamespace+"/"+name) {
			return errors.New("it has not")
		}
		return err
	})
	r.longestWindow = max(r.longestWindow, r.awaitReserved().Sub(start))
	r.count("windows opened by a force-delete")
}

func (r *run) anyResource() corev1.ResourceName { return pick(r.random, devices()).resource }

// rival creates an ordinary pod that requests devices. finish checks that the kubelet has not rejected the pod, and removes it.
func (r *run) rival(name corev1.ResourceName, count int) (finish func()) {
	r.node.CreatePod(testnode.NewPod("rival", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{name: *resource.NewQuantity(int64(count), resource.DecimalSI)}
	}))
	return func() {
		pod, err := r.node.Pod("default", "rival")
		if err != nil || pod.Status.Phase == corev1.PodFailed {
			r.Errorf("VIOLATION: an ordinary pod failed admission: %s (error %v)", pod.Status.Message, err)
		}
		r.remove("rival")
	}
}
