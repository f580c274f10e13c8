// Package journeys tests meshd as its users run it: the real programs, with
// real containerd, containers, Raft and tsnet. Run the tests with `make test`,
// which builds the programs and images and gives them root and a closed network.
package journeys
