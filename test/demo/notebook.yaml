apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  containers:
  - name: main
    image: localhost/glibc:1
    imagePullPolicy: Never
