# For `node shell`, in place of the machine's own /root/.bashrc.
PS1='\u@\h:\w\$ '
