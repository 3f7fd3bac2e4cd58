package api_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func ExampleClient_Attach() {
	client := api.NewClient(api.DefaultSocket)
	result, err := client.Attach(context.Background(), api.AttachRequest{Namespace: "ml", Pod: "notebook", Count: new(2)})
	if errors.Is(err, api.ErrInsufficient) {
		fmt.Println("try again later:", err)
		return
	}
	if err != nil {
		log.Fatal(err)
	}
	for _, attachment := range result.Attachments {
		fmt.Printf("%s is /dev/nvidia%d\n", attachment.GPU.UUID, attachment.GPU.Minor)
	}
}

func ExampleClient_Status() {
	_, err := api.NewClient("/nonexistent/gpuhotplugd.sock").Status(context.Background())
	if errors.Is(err, api.ErrUnavailable) {
		fmt.Println("the daemon is not running")
	}
	// Output: the daemon is not running
}
