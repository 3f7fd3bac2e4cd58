//go:build bench

package fleet

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"

	"github.com/gpuhotplug/gpuhotplug/internal/kube"
	"github.com/gpuhotplug/gpuhotplug/internal/testenv"
)

const (
	apiServer         = "kube-apiserver"
	scheduler         = "kube-scheduler"
	controllerManager = "kube-controller-manager"
	etcd              = "etcd"
	kwok              = "kwok"
)

// controlPlane is a cluster on the loopback address, whose nodes kwok keeps alive.
type controlPlane struct {
	t         *testing.T
	dir, logs string
	// pids has the process of each program.
	pids map[string]int
	// admin and core are both the administrator's. core can also watch, and read what is not JSON.
	admin *kube.Client
	core  *rest.RESTClient
}

func startControlPlane(t *testing.T, logs string) *controlPlane {
	c := &controlPlane{t: t, dir: testenv.SocketDir(t), logs: logs, pids: map[string]int{}}
	ports := freePorts(t, 3)
	store, peer := "http://127.0.0.1:"+ports[0], "http://127.0.0.1:"+ports[1]
	c.writeCredentials("https://127.0.0.1:" + ports[2])
	c.connect()

	c.start("etcd", etcd, "--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn", "--listen-client-urls="+store, "--advertise-client-urls="+store,
		"--listen-peer-urls="+peer, "--initial-advertise-peer-urls="+peer, "--initial-cluster=default="+peer)
	c.start("kubernetes", apiServer, "--etcd-servers="+store, "--bind-address=127.0.0.1", "--secure-port="+ports[2],
		"--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=203.0.113.0/24",
		"--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--token-auth-file=tokens.csv", "--authorization-mode=Node,RBAC",
		"--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key", "--service-account-issuer=https://kubernetes.default.svc")
	await(t, "the API server is ready", func() error { return c.admin.Get(t.Context(), "/readyz", nil) })
	c.installCRD()
	c.start("kubernetes", scheduler, "--kubeconfig="+scheduler+".conf", "--leader-elect=false", "--secure-port=0")
	// At its default rate, the controller manager would take minutes to issue the nodes' tokens.
	c.start("kubernetes", controllerManager, "--kubeconfig="+controllerManager+".conf", "--leader-elect=false", "--secure-port=0",
		"--use-service-account-credentials", "--service-account-private-key-file=tls.key", "--root-ca-file=tls.crt", "--kube-api-qps=200", "--kube-api-burst=200")

	// With the kubelet's lease duration, kwok renews each node's Lease every 10 s as the kubelet does.
	args := []string{"--kubeconfig=admin.conf", "--manage-all-nodes", "--node-lease-duration-seconds=40", "--cidr=198.18.0.1/15", "--node-ip=192.0.2.1"}
	for _, stage := range []string{"node/fast/node-initialize", "node/heartbeat-with-lease/node-heartbeat-with-lease", "pod/fast/pod-ready", "pod/fast/pod-delete"} {
		args = append(args, "--config="+filepath.Join(installed(t, kwok), "stages", stage+".yaml"))
	}
	c.start(kwok, kwok, args...)
	return c
}

// writeCredentials gives the scheduler and the controller manager their usual identities.
// An administrator's requests would bypass RBAC and the API server's priority and fairness.
func (c *controlPlane) writeCredentials(server string) {
	chain, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	testenv.Must(c.t, err)
	var tokens []byte
	for name, user := range map[string]string{
		"admin": "admin,admin,system:masters", scheduler: "system:kube-scheduler,scheduler", controllerManager: "system:kube-controller-manager,controllers",
	} {
		token := rand.Text()
		tokens = fmt.Appendf(tokens, "%s,%s\n", token, user)
		testenv.Must(c.t, writeKubeconfig(filepath.Join(c.dir, name+".conf"), name, server, chain, token))
	}
	for name, content := range map[string][]byte{"tls.crt": chain, "tls.key": key, "tokens.csv": tokens} {
		testenv.Must(c.t, os.WriteFile(filepath.Join(c.dir, name), content, 0o600))
	}
}

func writeKubeconfig(path, context, server string, ca []byte, token string) error {
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"fleet": {Server: server, CertificateAuthorityData: ca}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"fleet": {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{context: {Cluster: "fleet", AuthInfo: "fleet"}},
		CurrentContext: context,
	}, path)
}

func (c *controlPlane) adminKubeconfig() string { return filepath.Join(c.dir, "admin.conf") }

func (c *controlPlane) connect() {
	var err error
	c.admin, err = kube.Open(c.adminKubeconfig())
	testenv.Must(c.t, err)
	scheme := runtime.NewScheme()
	testenv.Must(c.t, corev1.AddToScheme(scheme))
	config := c.admin.Config()
	config.APIPath, config.GroupVersion, config.ContentType, config.QPS = "/api", &corev1.SchemeGroupVersion, runtime.ContentTypeProtobuf, -1
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	c.core, err = rest.RESTClientFor(config)
	testenv.Must(c.t, err)
}
