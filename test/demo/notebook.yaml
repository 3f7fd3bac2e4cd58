apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  containers:
  - name: main
    image: localhost/shell:1
    imagePullPolicy: Never
