// Package chart checks the Helm chart in deploy/helm/tenure with real Helm, a real
// kube-apiserver and Kubernetes' real controllers. The tests stand in for the
// kubelet, and run each pod's command, variables and probes as a local process.
//
// They have the build tag "clients". test/clients/run installs what they need.
package chart
