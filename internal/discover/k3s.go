package discover

import (
	"cmp"
	"errors"
	"io/fs"
	"path/filepath"
	"strings"
)

const (
	k3sDataDir   = "/var/lib/rancher/k3s"
	k3sConfig    = "/etc/rancher/k3s/config.yaml"
	k3sCRISocket = "/run/k3s/containerd/containerd.sock"
)

// k3sSettings reads the files that k3s writes at each start, since it wipes its flags from its command line.
func (h Host) k3sSettings(p process) (settings, error) {
	data := k3sDataDir
	if unpacked := filepath.Join(p.executable, "../../.."); filepath.Base(unpacked) == "data" { // DATA/data/HASH/bin/k3s
		data = filepath.Dir(unpacked)
	}
	s := settings{nodeName: h.nameInKubeconfig(filepath.Join(data, "agent/kubelet.kubeconfig"))}
	s.KubeletDir = p.absolute(flag(h.k3sKubeletArgs(p), "root-dir"))
	var crictl struct {
		Endpoint string `json:"runtime-endpoint"`
	}
	if err := readYAML(h.path(data, "agent/etc/crictl.yaml"), &crictl); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, err
	}
	s.CRISocket = cmp.Or(socketOf(crictl.Endpoint), k3sCRISocket)
	return s, nil
}

// k3sKubeletArgs returns the kubelet's flags in k3s's config files.
func (h Host) k3sKubeletArgs(p process) (args []string) {
	config := h.path(cmp.Or(p.absolute(p.getenv("K3S_CONFIG_FILE")), k3sConfig))
	for _, file := range append([]string{config}, filesIn(config+".d", ".yaml")...) {
		var keys map[string]any
		if readYAML(file, &keys) != nil { // they are optional, and the folder is confirmed by its socket
			continue
		}
		for _, key := range []string{"kubelet-arg", "kubelet-arg+"} {
			values, isList := keys[key].([]any)
			if !isList {
				values = []any{keys[key]}
			}
			for _, value := range values {
				if text, ok := value.(string); ok {
					args = append(args, "--"+strings.TrimLeft(text, "-"))
				}
			}
		}
	}
	return args
}
