# shellcheck shell=bash disable=SC2154
# The control plane and the kubelet. One key serves as CA, server key and service account key.

configure_cluster() {
  local pki=$root/etc/kubernetes/pki
  mkdir "$pki" "$root/root/.kube" "$root/etc/kubernetes/manifests"
  openssl req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=test-node \
    -addext subjectAltName=IP:127.0.0.1,IP:192.0.2.2 -keyout "$pki/ca.key" -out "$pki/ca.crt" 2>/dev/null
  add_user admin.conf admin system:masters
  add_user kubelet.conf "system:node:$NODE_NAME" system:nodes
  ln -s /etc/kubernetes/admin.conf "$root/root/.kube/config"
  fill_in /etc/kubernetes/kubelet.yaml CGROUP_DRIVER "$NODE_DRIVER"
  enable_unit multi-user.target etcd kube-apiserver kube-scheduler kube-controller-manager kubelet
}

# add_user KUBECONFIG USER GROUP
add_user() (
  local token
  umask 077
  token=$(openssl rand -hex 16)
  echo "$token,$2,$2,$3" >>"$root/etc/kubernetes/pki/tokens.csv"
  cat >"$root/etc/kubernetes/$1" <<YAML
apiVersion: v1
kind: Config
current-context: test
contexts:
- name: test
  context: {cluster: test, user: test}
clusters:
- name: test
  cluster:
    server: https://127.0.0.1:6443
    certificate-authority-data: $(base64 -w0 "$root/etc/kubernetes/pki/ca.crt")
users:
- name: test
  user: {token: "$token"}
YAML
)
